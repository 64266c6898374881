//! Schedules on a model of the executor.

mod model;

use std::collections::HashSet;

use laneway::{Element, Reduce};
use model::{Model, Player};

use super::choice::Algorithm::{Knomial, Ring, Scatter, SharedRing};
use super::*;
use crate::call::Kind;

/// The same for a gather or a scatter.
fn rooted_case(random: &mut fastrand::Rng, size: usize) -> Vec<(Kind, Vec<u8>, Vec<u8>)> {
    let (root, is_gather, is_varying, even) = (random.usize(..size), random.bool(), random.bool(), random.usize(..20));
    let lengths: Vec<_> = (0..size).map(|_| if is_varying { random.usize(..=even) } else { even }).collect();
    let blocks: Vec<Vec<_>> = lengths.iter().map(|&length| (0..length).map(|_| random.u8(..)).collect()).collect();
    let of_rank = |rank: usize| {
        let (counts, all) = if rank == root { (lengths.clone(), blocks.concat()) } else { Default::default() };
        let (counts, own) = (is_varying.then(|| counts.into()), blocks[rank].clone());
        if is_gather { (Kind::Gather { root, counts }, own, all) } else { (Kind::Scatter { root, counts }, all, own) }
    };
    (0..size).map(of_rank).collect()
}

/// Each rank's call and input, and what its output must be. In place, what is not output must stay.
fn case(random: &mut fastrand::Rng, size: usize) -> Vec<(Kind, Vec<u8>, Vec<u8>)> {
    let (which, root, reduce, most) =
        (random.u8(..9), random.usize(..size), Reduce::Sum, [0, 1, 3, 20][random.usize(..4)]);
    let (is_varying, even) = (which >= 6, random.usize(..=most));
    let mut count = || if is_varying { random.usize(..=most) } else { even };
    let matrix: Vec<Vec<_>> = (0..size).map(|_| (0..size).map(|_| count()).collect()).collect();
    let mut bytes = |count: usize| (0..count).map(|_| random.u8(..)).collect::<Vec<_>>();
    let blocks: Vec<Vec<_>> = matrix
        .iter()
        .map(|row| {
            (0..size).map(|at| bytes(if which % 3 == 2 && which > 2 { row[at] } else { matrix[0][at] })).collect()
        })
        .collect();
    let add =
        |sum: Vec<u8>, next: Vec<u8>| sum.iter().zip(next).map(|(left, right)| left.wrapping_add(right)).collect();
    let sum = |at: usize| blocks.iter().map(|row| row[at].clone()).reduce(add).unwrap();
    let counts = || is_varying.then(|| matrix[0].clone().into());
    let of_rank = |rank: usize| match which {
        0 => (Kind::Broadcast { root }, blocks[rank][0].clone(), blocks[root][0].clone()),
        1 => (Kind::Reduce { reduce, root }, blocks[rank][0].clone(), if rank == root { sum(0) } else { Vec::new() }),
        2 => (Kind::Allreduce { reduce }, blocks[rank][0].clone(), sum(0)),
        3 | 6 => (Kind::ReduceScatter { reduce, counts: counts() }, blocks[rank].concat(), sum(rank)),
        4 | 7 => (Kind::Allgather { counts: counts() }, blocks[0][rank].clone(), blocks[0].concat()),
        _ => {
            let counts =
                is_varying.then(|| Box::new([matrix[rank].clone(), matrix.iter().map(|row| row[rank]).collect()]));
            (
                Kind::AllToAll { counts },
                blocks[rank].concat(),
                blocks.iter().flat_map(|row| row[rank].clone()).collect(),
            )
        }
    };
    (0..size).map(of_rank).collect()
}

#[test]
fn every_schedule_ends_with_the_right_data_and_only_after_all_ranks_have_started() {
    let mut algorithms = HashSet::new();
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = match seed % 100 {
            0 | 50 => random.usize(20..=70),
            // With no fixed radix, too many to meet by flags.
            1 | 5 | 9 | 13 | 21 => random.usize(16..=18),
            _ => random.usize(1..=13),
        };
        let spread = if seed % 7 < 2 { random.u64(2..6) } else { 1 };
        let names = Vec::from_iter((0..size).map(|_| random.u64(..spread)));
        let policy = Policy {
            costs: Costs::default(),
            hosts: Hosts::new(names.iter().copied()).into(),
            has_segment: random.u8(..8) > 0,
            algorithm: random.choice([Knomial, Scatter, Ring, SharedRing, SharedRing]).filter(|_| seed % 14 % 8 > 1),
            radix: Some(random.usize(2..=if seed % 3 == 0 { 16 } else { 4 })).filter(|_| seed % 4 != 1),
            piece: random.choice([1, 3, 7, 1000]).map(|piece| if size > 13 { piece * 4 } else { piece }),
        };
        let draw = if seed % 5 == 2 { rooted_case } else { case };
        let (ranks, is_on_device) = (draw(&mut random, size), random.u8(..4) == 0);
        let player = |(rank, (kind, input, output)): (usize, &(Kind, Vec<u8>, Vec<u8>))| {
            let suits =
                matches!(kind, Kind::Broadcast { .. } | Kind::Allreduce { .. } | Kind::AllToAll { counts: None });
            let (is_in_place, lengths) = (suits && random.bool(), [input.len(), output.len()]);
            let call =
                Call { kind: kind.clone(), element: Element::U8, lengths, is_in_place, is_on_device, rank, size };
            let near = policy.hosts.beside(rank);
            let policy = Policy { has_segment: policy.has_segment && near.len() > 1, ..policy.clone() };
            let schedule = Schedule::new(call, &policy).unwrap();
            let output = if is_in_place { input.clone() } else { vec![0xaa; output.len()] };
            let areas = [input.clone(), output, vec![0x55; schedule.scratch]];
            Player { schedule, areas, host: near[0], next: 0, busy: 0, heard: 1 << rank, opened: [Span::EMPTY; 2] }
        };
        let players = ranks.iter().enumerate().map(player).collect();
        let mut model = Model { players, segments: Default::default(), devices_reach_each_other: random.bool() };
        model.play(&mut random);
        let players = model.players;
        for (player, (_, _, expected)) in players.iter().zip(&ranks) {
            let about = format!("seed {seed}: {} on {size} ranks", player.schedule.title);
            assert_eq!(player.schedule.title, players[0].schedule.title, "{about}");
            assert_eq!((player.next, player.busy), (player.schedule.steps.len(), 0), "{about}");
            assert_eq!(&player.areas[Area::Output as usize], expected, "{about}");
            assert_eq!(player.heard.count_ones() as usize, size, "{about}");
        }
        let Schedule { call, algorithm, .. } = &players[0].schedule;
        algorithms.insert((call.to_string().split(' ').next().unwrap().to_owned(), algorithm.clone()));
    }
    let has = |name: &str, form| algorithms.contains(&(name.into(), format!("shared, {form}")));
    assert!(has("allreduce", "whole") && has("allreduce", "ring") && has("reduce", "whole"));
    for name in "broadcast reduce allreduce reduce_scatter allgather all_to_all gather scatter".split(' ') {
        assert!(has(name, "blocks"), "{name}");
    }
    assert!(["all_to_all_varying", "gather_varying", "scatter_varying"].iter().all(|name| has(name, "cells")));
    assert!(["reduce", "allreduce", "reduce_scatter"].iter().all(|name| has(name, "mapped")));
    for name in "broadcast reduce allreduce reduce_scatter allgather".split(' ') {
        assert!(algorithms.contains(&(name.into(), "by hosts".into())), "{name}");
    }
}

fn allreduce_of(bytes: usize, size: usize, costs: [f64; 4], has_segment: bool) -> Schedule {
    let kind = Kind::Allreduce { reduce: Reduce::Sum };
    let (element, lengths) = (Element::U8, [bytes; 2]);
    let call = Call { kind, element, lengths, is_in_place: true, is_on_device: false, rank: 0, size };
    Schedule::new(call, &Policy { costs: Costs(costs), has_segment, ..Policy::default() }).unwrap()
}

#[test]
fn the_slower_a_lane_answers_the_longer_whole_buffers_are_exchanged() {
    let is_whole =
        |bytes, latency| allreduce_of(bytes, 16, [latency, 0.1, latency, 0.1], false).title.contains("knomial");
    assert!(is_whole(8, 100.0) && !is_whole(16 << 10, 100.0));
    assert!(is_whole(16 << 10, 25_000.0) && !is_whole(16 << 20, 25_000.0));
}

#[test]
fn a_huge_collective_has_bounded_steps_and_little_scratch_memory() {
    for size in [2, 6, 1000] {
        let schedule = allreduce_of(64 << 30, size, Costs::default().0, true);
        assert!(schedule.steps.len() < 100_000 && schedule.scratch < 256 << 20, "{}", schedule.title);
    }
}
