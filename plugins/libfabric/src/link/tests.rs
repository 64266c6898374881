//! Two links with messages passed by hand, for what a provider rarely does.

use super::*;

/// Both ends of a link that is up, at a position just before the 32 bits on the wire wrap round.
fn pair() -> [Link; 2] {
    let at = (1 << 32) - cost(0);
    let up = |name, remote| Link { name, remote: Some(remote), ..Link::default() };
    [up(1, 2), up(2, 1)].map(|it| Link {
        sent: at,
        confirmed: at,
        credited: at,
        received: at,
        consumed: at,
        told: at,
        ..it
    })
}

fn take(link: &mut Link, header: Header) -> Vec<News> {
    let mut news = Vec::new();
    link.receive(&header, &[], |it| news.push(it));
    link.review(|it| news.push(it));
    news
}

/// Sends all that one link owes to the other, and gives the news there.
fn pass(from: &mut Link, to: &mut Link) -> Vec<News> {
    let mut news = Vec::new();
    while let Some(kind) = from.due() {
        news.extend(take(to, from.header(kind)));
        from.has_sent(kind);
    }
    news
}

#[test]
fn a_flush_waits_for_frames_that_its_probe_has_overtaken() {
    let [mut near, mut far] = pair();
    let [first, second, third] = [1, 2, 3].map(|word| near.frame(Head(word, 0), 0));
    assert!(near.flush(7));
    assert!(pass(&mut near, &mut far).is_empty() && take(&mut far, third).is_empty());
    assert!(matches!(take(&mut far, first)[..], [News::Frame(Head(1, 0), _)]));
    assert!(pass(&mut far, &mut near).is_empty() && !far.receive_next(&second, 0));
    assert!(matches!(take(&mut far, second)[..], [News::Frame(Head(2, 0), _), News::Frame(Head(3, 0), _)]));
    assert!(matches!(pass(&mut far, &mut near)[..], [News::Completion(7, Ok(0))]));
}

#[test]
fn a_lost_frame_ends_the_link_though_the_peer_goes_on_talking() {
    let [mut near, mut far] = pair();
    near.frame(Head(1, 0), 0);
    for _ in 1..DEAD {
        far.tick();
        pass(&mut far, &mut near);
        assert!(pass(&mut near, &mut far).is_empty() && take(&mut far, near.frame(Head(2, 0), 0)).is_empty());
    }
    far.tick();
    assert!(matches!(pass(&mut far, &mut near)[..], [News::Down(_)]));
}

#[test]
fn credit_returns_as_frames_are_read_and_a_sender_that_ignores_it_loses_its_link() {
    let [mut near, mut far] = pair();
    let fill = |near: &mut Link, far: &mut Link| {
        let frames = std::iter::from_fn(|| near.admits_frame().then(|| near.frame(Head(0, 0), 0)));
        frames.map(|frame| take(far, frame).len()).sum::<usize>()
    };
    assert_eq!(fill(&mut near, &mut far), 256);
    (0..64).for_each(|_| far.consume(0));
    assert!(matches!(pass(&mut far, &mut near)[..], [News::Room]));
    assert_eq!(fill(&mut near, &mut far), 64);
    assert!(matches!(&take(&mut far, near.frame(Head(0, 0), 0))[..], [News::Down(why)] if why.code() == Code::Invalid));
}

#[test]
fn a_peer_that_closes_ends_a_flush_of_what_it_has() {
    let [mut near, mut far] = pair();
    take(&mut far, near.frame(Head(1, 0), 0));
    assert!(near.flush(7));
    far.close(false);
    assert!(matches!(pass(&mut far, &mut near)[..], [News::Completion(7, Ok(0)), News::Down(_)]));
}

#[test]
fn a_peer_whose_frames_overlap_loses_its_link() {
    for offsets in [[8, 0], [8, 16], [8, 8]] {
        let [near, mut far] = pair();
        let [first, second] = offsets.map(|offset| Header::new(Kind::Frame, 2, near.sent + offset, 0, Head(0, 0)));
        assert!(take(&mut far, first).is_empty());
        assert!(matches!(&take(&mut far, second)[..], [News::Down(why)] if why.code() == Code::Invalid));
        assert!(far.early.is_empty());
    }
}
