//! A stage's open calls. Each runs as a task, so that none delays a request.

use tokio::task::JoinSet;

pub struct Calls<T>(JoinSet<T>);

impl<T: Send + 'static> Calls<T> {
    pub fn new() -> Calls<T> {
        Calls(JoinSet::new())
    }

    pub fn make(&mut self, call: impl Future<Output = T> + Send + 'static) {
        self.0.spawn(call);
    }

    pub fn open(&self) -> usize {
        self.0.len()
    }

    /// Never ends while no call is open. Dropping the future loses no answer.
    pub async fn answer(&mut self) -> T {
        match self.0.join_next().await {
            Some(answer) => answer.expect("a call does not panic"),
            None => std::future::pending().await,
        }
    }

    /// One that has come already.
    pub fn answer_now(&mut self) -> Option<T> {
        Some(self.0.try_join_next()?.expect("a call does not panic"))
    }

    pub async fn abandon(&mut self) {
        self.0.shutdown().await;
    }
}
