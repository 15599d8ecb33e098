//! Limits how many stores the operator reads at once, which bounds the memory that tenants' servers can make it use.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::Semaphore;

/// So that one tenant's slow server cannot take every permit.
const READS_PER_NAMESPACE: usize = 2;

static READS: Semaphore = Semaphore::const_new(8);
static NAMESPACES: Mutex<BTreeMap<String, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

/// The read may go on until the result is dropped.
pub async fn acquire(namespace: &str) -> impl Sized + use<> {
    (of_namespace(namespace).acquire_owned().await, READS.acquire().await)
}

fn of_namespace(namespace: &str) -> Arc<Semaphore> {
    let mut namespaces = NAMESPACES.lock().unwrap_or_else(PoisonError::into_inner);
    namespaces.retain(|_, reads| reads.strong_count() > 0);
    namespaces.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
        let reads = Arc::new(Semaphore::new(READS_PER_NAMESPACE));
        namespaces.insert(namespace.to_owned(), Arc::downgrade(&reads));
        reads
    })
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_namespace_with_many_slow_reads_holds_up_no_other() {
        let mut queue = Vec::from_iter((0..100).map(|_| Box::pin(acquire("slow"))));
        let running = Vec::from_iter(queue.iter_mut().filter_map(|read| read.now_or_never()));
        assert_eq!(running.len(), READS_PER_NAMESPACE);
        assert!(acquire("other").now_or_never().is_some());
    }
}
