//! Laneway reads completions as libmlx5 does.

use laneway_mlx5::{CompletionQueue, ReceiveQueue};
use laneway_verbs::sys::*;
use laneway_verbs::{Action, Name, Receive};
use mlx5_stand_in::{Control, INFINIBAND};

use crate::client::*;

fn write(link: &Link) -> Work<'static> {
    signalled(Action::Write(link.far.remote(0)), Data::Inline(b"x"))
}

#[test]
#[ignore = "needs libmlx5"]
fn every_syndrome_gives_the_librarys_status() {
    let control = Control::take();
    let links = [(); 2].map(|()| Link::open(INFINIBAND, true));
    // SAFETY: the library no longer polls this queue.
    let mut ours = unsafe { CompletionQueue::new(links[0].near.sent.as_ptr()) }.unwrap();
    // Those that `mlx5dv.h` names, but for that of memory windows.
    for syndrome in [0x01, 0x02, 0x04, 0x05, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22] {
        control.watch(move |_| Some(syndrome));
        links.iter().for_each(|link| link.post(&[write(link)]));
        let status = links[1].near.wait(&links[1].near.sent).status;
        assert_eq!(eventually(|| ours.take(|it| (it.number(), it.status()))), (number(&links[0].sender), status));
        links.iter().for_each(Link::restart);
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn messages_of_every_short_size_reach_their_buffers_in_the_order_posted() {
    let _control = Control::take();
    for link in every_link() {
        let Link { near, far, .. } = &link;
        // SAFETY: the library no longer uses these queues.
        let (mut completions, mut receives) = unsafe {
            (CompletionQueue::new(far.received.as_ptr()).unwrap(), ReceiveQueue::new(far.receives.as_ptr()).unwrap())
        };
        let receive = |buffer: u32| Receive { buffer, local: far.local(buffer as usize * 200, 150) };
        // SAFETY: the memory is the link's.
        let post = |receives: &mut ReceiveQueue, buffers: &[Receive]| unsafe { receives.post(buffers) };
        post(&mut receives, &(0..RECEIVES as u32).map(receive).collect::<Vec<_>>()).unwrap();
        assert!(post(&mut receives, &[receive(999)]).is_err());
        for length in 0..=150 {
            let bytes: Vec<_> = (1..=length).map(|at| (at + length) as u8 | 1).collect();
            link.status_of(Action::Send(Name(!length)), Data::Inline(&bytes));
            // SAFETY: it is a completion of this queue's.
            let got = eventually(|| completions.take(|completion| unsafe { receives.complete(completion) }));
            assert_eq!((got.status, got.buffer, got.to, got.length), (IBV_WC_SUCCESS, length, Name(!length), length));
            assert_eq!(far.read(length as usize * 200, bytes.len() + 1), [bytes, vec![0]].concat());
            assert!(completions.take(drop_entry).is_none());
            post(&mut receives, &[receive(length + RECEIVES as u32)]).unwrap();
        }
        link.status_of(Action::Send(Name(0)), Data::At(near.local(0, 151)));
        // SAFETY: as above.
        let got = eventually(|| completions.take(|completion| unsafe { receives.complete(completion) }));
        assert_eq!((got.status, got.buffer), (IBV_WC_LOC_LEN_ERR, 151));
    }
}

fn drop_entry(_: laneway_mlx5::Completion) {}

/// libmlx5 reads this variable whenever it makes a completion queue.
#[test]
#[ignore = "needs libmlx5"]
fn entries_of_128_bytes_work_too() {
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let output = again.args(["--ignored", "completions::messages_of"]).env("MLX5_CQE_SIZE", "128").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

#[test]
#[ignore = "needs libmlx5"]
fn arming_wakes_once_and_is_refused_while_a_completion_waits() {
    let control = Control::take();
    let link = Link::open(INFINIBAND, false);
    // SAFETY: the library no longer polls or arms this queue.
    let mut ours = unsafe { CompletionQueue::new(link.near.sent.as_ptr()) }.unwrap();
    for _ in 0..6 {
        assert!(ours.arm());
        control.run();
        assert!(!link.near.take_event(0));
        link.post(&[write(&link)]);
        assert!(link.near.take_event(10_000));
        ours.woken();
        assert!(!ours.arm());
        ours.take(drop_entry).unwrap();
    }
}

#[test]
#[ignore = "needs libmlx5"]
fn disowned_completions_name_no_queue_pair() {
    let control = Control::take();
    let link = Link::open(INFINIBAND, false);
    // SAFETY: the library no longer polls this queue.
    let (mut ours, sender) = (unsafe { CompletionQueue::new(link.near.sent.as_ptr()) }.unwrap(), number(&link.sender));
    for disowned in [sender, sender + 1] {
        link.post(&[write(&link); 2]);
        control.run();
        ours.disown(disowned);
    }
    let numbers: Vec<_> = std::iter::from_fn(|| ours.take(|completion| completion.number())).collect();
    assert_eq!(numbers, [0, 0, sender, sender]);
}
