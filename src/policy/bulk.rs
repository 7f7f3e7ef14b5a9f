//! Which jobs fit in one request.

use std::collections::BTreeSet;

/// Of all the pieces in one request.
const MOST_BYTES: usize = 4 << 20;

/// A job's part of a request that carries several.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Stands for all that those jobs must have in common.
    pub route: String,
    /// What its answer is known by, which no other job of its request may have.
    pub key: Option<String>,
    pub bytes: usize,
}

/// What a request holds so far.
#[derive(Default)]
pub struct Filling {
    pub bytes: usize,
    pub cost: u64,
    keys: BTreeSet<String>,
}

impl Filling {
    /// Two jobs with one key do not fit together, since their answers could not be told apart.
    pub fn fits(&self, piece: &Piece, cost: u64, can_pay: impl Fn(u64) -> bool) -> bool {
        self.bytes + piece.bytes <= MOST_BYTES
            && can_pay(self.cost.saturating_add(cost))
            && piece
                .key
                .as_ref()
                .is_none_or(|key| !self.keys.contains(key))
    }

    pub fn add(&mut self, piece: Option<&Piece>, cost: u64) {
        self.cost = self.cost.saturating_add(cost);
        if let Some(piece) = piece {
            self.bytes += piece.bytes;
            self.keys.extend(piece.key.clone());
        }
    }
}
