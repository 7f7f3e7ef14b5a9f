//! Which jobs fit in one request.

use std::collections::BTreeSet;

/// Of all the pieces in one request.
const MOST_BYTES: usize = 4 << 20;

/// A job's part of a bulk request.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Stands for all that those jobs must have in common.
    pub route: String,
    /// What its answer is known by, which no other job of its request may have.
    pub key: Option<String>,
    pub bytes: usize,
}

/// The most that one request may hold.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub jobs: usize,
    pub cost: u64,
}

/// What a request holds so far.
#[derive(Default)]
pub struct Filling {
    pub jobs: usize,
    pub bytes: usize,
    pub cost: u64,
    keys: BTreeSet<String>,
}

impl Filling {
    pub fn of(piece: Option<&Piece>, cost: u64) -> Filling {
        let mut filling = Filling::default();
        filling.add(piece, cost);
        filling
    }

    /// Returns whether the job fitted. Two with one key do not, since their answers could not be told apart.
    pub fn try_add(&mut self, piece: &Piece, cost: u64, capacity: Capacity) -> bool {
        let fits = self.jobs < capacity.jobs
            && self.bytes + piece.bytes <= MOST_BYTES
            && self.cost.saturating_add(cost) <= capacity.cost
            && piece
                .key
                .as_ref()
                .is_none_or(|key| !self.keys.contains(key));
        if fits {
            self.add(Some(piece), cost);
        }
        fits
    }

    pub fn add(&mut self, piece: Option<&Piece>, cost: u64) {
        self.jobs += 1;
        self.cost = self.cost.saturating_add(cost);
        if let Some(piece) = piece {
            self.bytes += piece.bytes;
            self.keys.extend(piece.key.clone());
        }
    }
}
