//! Which jobs fit in one request, and how many it should hold.

use std::collections::BTreeSet;

/// Of all the pieces in one request.
const MOST_BYTES: usize = 4 << 20;
/// With more requests than this to a quota, the part that is too little for one does not matter.
const COARSE: u64 = 50;
const FIRST_SIZE: usize = 2;
/// No request is more than this many times as large as one that has passed.
const MOST_UNPROVEN: usize = 8;
const GROWS_AFTER: u32 = 10;
const LEAST_WINDOW: usize = 4;

/// A job's part of a bulk request.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Stands for all that those jobs must have in common.
    pub route: String,
    /// What its answer is known by, which no other job of its request may have.
    pub key: Option<String>,
    pub bytes: usize,
    /// What its request costs with no job in it.
    pub base_cost: u64,
}

/// The most that one request may hold.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub jobs: usize,
    pub cost: u64,
}

impl Capacity {
    /// Lowers its cost to a whole fraction of a quota, so that none of that is too little for a request.
    pub fn dividing_its_quota(self, base_cost: u64, job_cost: u64) -> Capacity {
        let full = job_cost
            .saturating_mul(self.jobs as u64)
            .saturating_add(base_cost)
            .max(1);
        let requests = self.cost.div_ceil(full);
        let is_coarse = requests <= COARSE && self.cost != u64::MAX;
        Capacity {
            cost: if is_coarse {
                self.cost / requests
            } else {
                self.cost
            },
            ..self
        }
    }
}

/// Learns how many jobs a request should hold, and how many requests may be open meanwhile.
///
/// It starts small, so that a mistake costs a few rows, and doubles. The second request that has to be halved
/// ends that. From then on it grows slowly, so a 413 or a file of bad rows costs few requests.
#[derive(Clone, Copy, Debug)]
pub struct Sizing {
    most: usize,
    pub jobs: usize,
    is_doubling: bool,
    has_failed: bool,
    /// The largest request that has passed.
    proven: usize,
    /// Whole successes since the last failure or growth.
    passes: u32,
    pub window: usize,
}

impl Sizing {
    pub fn up_to(most: usize) -> Sizing {
        Sizing {
            most,
            jobs: most.min(FIRST_SIZE),
            is_doubling: true,
            has_failed: false,
            proven: 0,
            passes: 0,
            window: if most > 1 { LEAST_WINDOW } else { usize::MAX },
        }
    }

    pub fn is_full_grown(&self) -> bool {
        self.jobs == self.most
    }

    /// The size that it is heading for.
    pub fn expected(&self) -> usize {
        if self.is_doubling {
            self.most
        } else {
            self.jobs
        }
    }

    /// The API took a request of this many jobs, and some are done.
    pub fn passed(&mut self, jobs: usize) {
        self.proven = self.proven.max(jobs);
        self.window = self.window.saturating_add(1);
        self.passes += 1;
        if self.is_doubling {
            self.jobs = self
                .jobs
                .max((2 * self.jobs).min(MOST_UNPROVEN * self.proven))
                .min(self.most);
        } else if self.passes >= GROWS_AFTER {
            self.passes = 0;
            self.jobs = (self.jobs + self.jobs.div_ceil(2)).min(self.most);
        }
    }

    /// A request of this many jobs failed while `open` were. In an outage that says nothing of the next.
    pub fn failed(&mut self, jobs: usize, open: usize, is_outage: bool) {
        self.passes = 0;
        if jobs > 1 {
            self.jobs = self.jobs.min(jobs.div_ceil(2));
            self.is_doubling = is_outage || !std::mem::replace(&mut self.has_failed, true);
            self.window = self.window.min(open + LEAST_WINDOW);
        }
    }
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
        let mut filling = Filling {
            cost: piece.map_or(0, |piece| piece.base_cost),
            ..Filling::default()
        };
        filling.add(piece, cost);
        filling
    }

    /// Returns whether the job fitted. Two with one key do not, since their answers could not be told apart.
    pub fn try_add(&mut self, piece: &Piece, cost: u64, capacity: Capacity) -> bool {
        let fits = self.jobs < capacity.jobs
            && self.bytes + piece.bytes <= MOST_BYTES
            && self.cost.saturating_add(cost) <= capacity.cost
            && !self.has_key_of(piece);
        if fits {
            self.add(Some(piece), cost);
        }
        fits
    }

    pub fn has_key_of(&self, piece: &Piece) -> bool {
        piece
            .key
            .as_ref()
            .is_some_and(|key| self.keys.contains(key))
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
