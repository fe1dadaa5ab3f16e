//! Sockets in async code.

use farlane_mq::{Pull, Push};

use crate::harness::*;

cases! {
    Farlane: two_tasks_on_one_thread_wait_for_each_other;
}

fn two_tasks_on_one_thread_wait_for_each_other(way: &Way) {
    let (push, endpoint): (Push, _) = way.bound(marks(2));
    let pull: Pull = way.connected(&endpoint, marks(2));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let (mut push, mut pull) = (push.into_async().unwrap(), pull.into_async().unwrap());
        assert!(tokio::time::timeout(SETTLE, pull.recv()).await.is_err());
        let sender = tokio::spawn(async move {
            for number in 0..300 {
                push.send_parts([b"job", &numbered(number, 8 + number * 200)[..]]).await.unwrap();
            }
            push.loan(100_000).await.unwrap().send().unwrap();
            push
        });
        for number in 0..300 {
            let parts = tokio::time::timeout(PATIENCE, pull.recv_parts()).await.unwrap().unwrap();
            assert_eq!((&parts[0], number_of(&parts[1])), (&"job".into(), number));
        }
        assert_eq!(pull.recv().await.unwrap().len(), 100_000);
        sender.await.unwrap();
    });
}
