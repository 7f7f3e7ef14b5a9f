//! Tells the limiter when a request has been written, which is when it counts.

use std::sync::Arc;

use parking_lot::Mutex;

/// Takes whether the request was written.
type Tell = Box<dyn FnOnce(bool) + Send>;

/// It is given once, by whichever of its clones comes first. The default tells nobody.
#[derive(Clone, Default)]
pub struct Notice(Option<Arc<Mutex<Option<Tell>>>>);

impl Notice {
    pub fn new(tell: impl FnOnce(bool) + Send + 'static) -> Notice {
        Notice(Some(Arc::new(Mutex::new(Some(Box::new(tell))))))
    }

    pub fn give(&self) {
        self.tell(true);
    }

    /// The request will never be written.
    pub fn waive(&self) {
        self.tell(false);
    }

    fn tell(&self, is_written: bool) {
        let tell = self.0.as_ref().and_then(|tell| tell.lock().take());
        if let Some(tell) = tell {
            tell(is_written);
        }
    }
}
