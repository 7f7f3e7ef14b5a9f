//! Why an attempt failed.

use serde::{Deserialize, Serialize};

use super::cause::{Cause, Kind};

/// Why an attempt failed, as far as that decides who is to blame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fault {
    /// No connection, 502, 503 or 504: most likely the API's.
    Unavailable,
    /// 401: most likely the credentials'.
    Unauthorized,
    /// 403: this job's, or the credentials'.
    Forbidden,
    /// Other 5xx, 408, a timeout or `--retry-on`: most likely this job's, but worth another try.
    Error,
    /// Other 4xx, or a 2xx that says that it failed: the API is up, and will not take this job.
    Rejected,
    /// A throttle that other jobs seem to escape.
    Throttled,
    /// The user's own code says to try again, or the API's answer is of no use.
    Retry,
    /// The user's own rule or code says to give up.
    Hopeless,
}

impl Fault {
    /// Whether it may be the credentials' fault.
    pub fn is_denial(self) -> bool {
        matches!(self, Fault::Unauthorized | Fault::Forbidden)
    }

    /// Whether the API or the user's code answered, and said no. Waiting seldom mends that.
    pub fn is_rejection(self) -> bool {
        matches!(self, Fault::Rejected | Fault::Retry)
    }

    pub fn may_be_an_outage(self) -> bool {
        matches!(
            self,
            Fault::Unavailable | Fault::Unauthorized | Fault::Forbidden | Fault::Error
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub fault: Fault,
    pub cause: Cause,
    pub reach: Reach,
}

/// How far a failed request came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// There was no connection or no key, so nothing of the job reached the API.
    Unsent,
    /// The API said that it failed.
    Answered,
    /// The API may have acted on it, and its answer is lost.
    Lost,
    /// The API has acted on it, or may have and must not twice. It is never sent again.
    Taken,
}

impl Failure {
    pub fn sent(fault: Fault, cause: impl Into<Cause>) -> Failure {
        Failure {
            fault,
            cause: cause.into(),
            reach: Reach::Answered,
        }
    }

    pub fn was_sent(&self) -> bool {
        self.reach != Reach::Unsent
    }

    /// For a request that must not go twice.
    pub fn of_final_write(self) -> Failure {
        // A server refuses a client's certificate before it reads any request.
        let is_turned_away = matches!(self.cause.kind, Some(Kind::Connection(_)));
        if self.reach != Reach::Lost || is_turned_away {
            return self;
        }
        Failure {
            cause: self.cause.reworded(in_doubt),
            reach: Reach::Taken,
            ..self
        }
    }

    pub fn of_own_throttle(cause: &Cause) -> Failure {
        let cause =
            cause.reworded(|text| format!("{text}, again and again while other jobs passed"));
        Failure::sent(Fault::Throttled, cause)
    }

    pub fn unsent(fault: Fault, cause: impl Into<Cause>) -> Failure {
        Failure {
            fault,
            cause: cause.into(),
            reach: Reach::Unsent,
        }
    }
}

/// The error of a write that the API may have acted on.
pub fn in_doubt(why: &str) -> String {
    format!(
        "in doubt: {why}; see whether the API has it before you send it again, or give --idempotent"
    )
}
