//! What replies mean, and how much of each is read.

use bytesize::ByteSize;

use crate::engine::handler::MaxBody;
use crate::policy::replies::rules::{Action, Rule, Rules};

const LARGEST_BODY: u64 = 64 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Replies")]
pub struct ReplyFlags {
    /// Replies that mean done; a rule is a status (404, 5xx), a body field (/errors, /error/code=17, /status!=ok), or both (400:/error/code=17); repeatable
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    done_on: Vec<Rule>,
    /// Replies that mean the job is dead at once; repeatable
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    dead_on: Vec<Rule>,
    /// Replies that are tried again, as a 500 is; repeatable
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    retry_on: Vec<Rule>,
    /// Replies that pause everyone and spend no attempt; repeatable
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    throttle_on: Vec<Rule>,
    /// Replies that mean the credentials are refused, as a 401 does; repeatable
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    unauthorized_on: Vec<Rule>,
    /// A longer reply is cut here, and its result says so [default: one over 8MiB makes its job dead]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_body: Option<usize>,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text
        .parse::<ByteSize>()
        .ok()
        .map(|size| size.as_u64())
        .filter(|bytes| *bytes <= LARGEST_BODY);
    bytes
        .map(|bytes| bytes as usize)
        .ok_or("write a size up to 64MiB, such as 0, 64KiB or 1MiB")
}

impl ReplyFlags {
    pub fn max_body(&self) -> MaxBody {
        let given = |bytes| MaxBody {
            bytes,
            may_cut: true,
        };
        self.max_body.map(given).unwrap_or_default()
    }

    pub fn rules(&self) -> Rules {
        let rules = [
            (&self.done_on, Action::Done),
            (&self.dead_on, Action::Dead),
            (&self.retry_on, Action::Retry),
            (&self.throttle_on, Action::Throttle),
            (&self.unauthorized_on, Action::Unauthorized),
        ];
        let rules = rules
            .into_iter()
            .flat_map(|(rules, action)| rules.iter().map(move |rule| (rule.clone(), action)));
        Rules::new(rules.collect())
    }
}
