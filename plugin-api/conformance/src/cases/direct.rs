//! Puts and gets on a peer's granted memory. There is no link, and the owner's port is never polled.

use laneway_plugin_api::{Capability, Code, Key, Operation, Piece, Registration, Token};

use super::limits::{Shape, hold, hold_in};
use crate::report::{Check, require};
use crate::rig::{Memory, NEAR, Rig, pattern};

const BOTH: u32 = Registration::READ | Registration::WRITE;
/// The bytes on each side of a grant, which belong to the same allocation and must not be reached.
const FRINGE: usize = 72;

/// Memory, and the bytes that it should hold.
struct Tracked {
    memory: Memory,
    bytes: Vec<u8>,
}

impl Tracked {
    fn new(rig: &mut Rig, memory: Memory) -> Check<Tracked> {
        let bytes = pattern(rig.next_serial(), memory.span.length);
        rig.store(&memory, &bytes).map(|()| Tracked { memory, bytes })
    }

    fn local(rig: &mut Rig, claim: &Capability, length: usize) -> Check<Tracked> {
        let memory = rig.provide(NEAR, &Capability { flags: 0, ..*claim }, claim.destination, length, None)?;
        Tracked::new(rig, memory)
    }

    fn check(&self, rig: &mut Rig, what: &str) -> Check {
        let found = rig.load(&self.memory)?;
        let first_wrong = || found.iter().zip(&self.bytes).take_while(|(found, due)| found == due).count();
        require!(found == self.bytes, "{what} is wrong from byte {} on", first_wrong());
        Ok(())
    }
}

/// Memory that the far side has granted, with its fringes, and the near side's attachment to it.
struct Granted {
    whole: Tracked,
    grant: Registration,
    attachment: u64,
}

impl Granted {
    fn new(rig: &mut Rig, claim: &Capability, length: usize, access: u32) -> Check<Granted> {
        let far = rig.far();
        rig.sides[far].stalled = far != NEAR;
        let (memory, about) = rig.described(claim, claim.source, length + 2 * FRINGE, false)?;
        let whole = Tracked::new(rig, memory)?;
        let grant = rig.grant(&memory.part(FRINGE, length), &about, access)?;
        let attachment = rig.attach(&grant.key).map_err(|error| rig.judge(error))?;
        Ok(Granted { whole, grant, attachment })
    }
}

/// One piece: which of a case's grants, the offsets there and here, and the length.
#[derive(Clone, Copy)]
struct Step {
    grant: usize,
    there: u64,
    here: usize,
    length: u64,
}

impl Step {
    fn first(length: usize) -> Step {
        Step { grant: 0, there: 0, here: 0, length: length as u64 }
    }
}

struct Scene {
    grants: Vec<Granted>,
    local: Tracked,
}

impl Scene {
    /// A grant of `length` bytes for each of these rights, and as much local memory as they have together.
    fn new(rig: &mut Rig, claim: &Capability, length: usize, rights: &[u32]) -> Check<Scene> {
        let grants = rights.iter().map(|&access| Granted::new(rig, claim, length, access)).collect::<Check<_>>()?;
        Ok(Scene { grants, local: Tracked::local(rig, claim, length * rights.len())? })
    }

    fn post(&self, rig: &mut Rig, steps: &[Step], is_put: bool) -> Check<Token> {
        let piece = |&Step { grant, there, here, length }: &Step| {
            let here = self.local.memory.span.address as u64 + here as u64;
            let (source, destination) = if is_put { (here, there) } else { (there, here) };
            Piece { source, destination, length, registration: self.grants[grant].attachment }
        };
        rig.direct(&steps.iter().map(piece).collect::<Vec<_>>(), &self.local.memory.class, is_put)
    }

    /// Posts every list before it waits for any. Their bytes, and no others, must then have moved.
    fn carry<'a>(&mut self, rig: &mut Rig, lists: impl IntoIterator<Item = &'a [Step]>, is_put: bool) -> Check {
        let mut tokens = Vec::new();
        for steps in lists {
            tokens.push(self.post(rig, steps, is_put)?);
            for &Step { grant, there, here, length } in steps {
                let there = &mut self.grants[grant].whole.bytes[FRINGE + there as usize..][..length as usize];
                let here = &mut self.local.bytes[here..][..length as usize];
                if is_put { there.copy_from_slice(here) } else { here.copy_from_slice(there) }
            }
        }
        tokens.into_iter().try_for_each(|token| rig.succeed(token).map(drop))?;
        self.check(rig, if is_put { "a put" } else { "a get" })
    }

    /// Carries the lists one way, and then the other with fresh local bytes.
    fn carry_both_ways(&mut self, rig: &mut Rig, steps: &[Step], longest: usize) -> Check {
        self.carry(rig, steps.chunks(longest), true)?;
        self.local = Tracked::new(rig, self.local.memory)?;
        self.carry(rig, steps.chunks(longest), false)
    }

    fn deny(&self, rig: &mut Rig, step: Step, is_put: bool, why: &str) -> Check {
        let what = format!("a {} {why}", if is_put { "put" } else { "get" });
        let outcome = self.post(rig, &[step], is_put).and_then(|token| rig.outcome(token))?;
        require!(outcome.as_ref().is_err_and(|it| it.code() == Code::Denied), "{what} ended with {outcome:?}");
        self.check(rig, &what)
    }

    fn check(&self, rig: &mut Rig, after: &str) -> Check {
        self.local.check(rig, &format!("after {after}, the local memory"))?;
        self.grants.iter().try_for_each(|it| it.whole.check(rig, &format!("after {after}, the owner's memory")))
    }
}

/// Tries each claim on grants of `length` bytes.
fn on_each_claim(rig: &mut Rig, length: usize, attempt: fn(&mut Rig, &Capability, usize) -> Check) -> Check {
    let shapes = |_: &Capability| vec![Shape { length, entries: 1 }];
    hold_in(rig, Operation::DIRECT, shapes, |rig, claim, _| attempt(rig, claim, length))
}

pub(super) fn direct_lists_span_grants(rig: &mut Rig) -> Check {
    const LENGTHS: [usize; 8] = [1, 16, 255, 4096, 0, 4097, 3, 70_001];
    on_each_claim(rig, 1 << 18, |rig, claim, length| {
        let mut scene = Scene::new(rig, claim, length, &[BOTH; 3])?;
        let (mut steps, mut ends, mut here) = (Vec::new(), [0; 3], 0);
        // Runs of one grant and lone pieces, which are neighbours on both sides, on one, or on neither.
        for (at, size) in LENGTHS.repeat(3).into_iter().enumerate() {
            let grant = [0, 0, 0, 1, 2, 1, 2, 2, 0][at % 9];
            let there = ends[grant] + [0, 0, 5][at % 3];
            steps.push(Step { grant, there: there as u64, here, length: size as u64 });
            (ends[grant], here) = (there + size, here + size + [0, 9][at / 2 % 2]);
        }
        steps.insert(7, Step { grant: 1, there: length as u64 - 10, here, length: 10 });
        let longest = claim.max_list as usize;
        [longest, longest.min(4), 1].into_iter().try_for_each(|longest| {
            scene.local = Tracked::new(rig, scene.local.memory)?;
            scene.carry_both_ways(rig, &steps, longest)
        })
    })
}

pub(super) fn direct_accesses_keep_their_limits(rig: &mut Rig) -> Check {
    hold(rig, Operation::DIRECT, |rig, claim, Shape { length, entries }| {
        // The order is reversed on one side, so that no two pieces can be joined.
        let size = length / entries as usize;
        let step = |at| Step { there: (length - (at + 1) * size) as u64, here: at * size, ..Step::first(size) };
        let steps: Vec<_> = (0..entries as usize).map(step).collect();
        Scene::new(rig, claim, length, &[BOTH])?.carry_both_ways(rig, &steps, steps.len())
    })
}

pub(super) fn a_grant_has_bounds_and_rights(rig: &mut Rig) -> Check {
    on_each_claim(rig, 1000, |rig, claim, length| {
        let mut scene = Scene::new(rig, claim, length, &[BOTH, Registration::READ, Registration::WRITE, 0])?;
        let (all, end) = (Step::first(length), length as u64);
        for is_put in [true, false] {
            for (there, length) in [(0, end + 1), (end - 7, 8), (end, 1), (u64::MAX - 7, 8), (u64::MAX - 7, 16)] {
                let why = format!("of {length} bytes at offset {there}, outside the grant,");
                scene.deny(rig, Step { there, length, ..all }, is_put, &why)?;
            }
            let (lacking, having) = if is_put { (1, 2) } else { (2, 1) };
            scene.deny(rig, Step { grant: lacking, ..all }, is_put, "with only the other right")?;
            scene.deny(rig, Step { grant: 3, ..all }, is_put, "with no rights")?;
            scene.carry(rig, [&[Step { grant: having, ..all }][..]], is_put)?;
        }
        Ok(())
    })
}

pub(super) fn a_revoked_grant_is_never_touched(rig: &mut Rig) -> Check {
    on_each_claim(rig, 3 << 20, |rig, claim, length| {
        let (mut scene, all) = (Scene::new(rig, claim, length, &[BOTH; 2])?, Step::first(length));
        let Granted { grant, whole: Tracked { memory, .. }, .. } = scene.grants[0];
        // This put may end either way, but not go on once the grant has ended.
        let racing = scene.post(rig, &[all], true)?;
        rig.revoke(grant.handle)?;
        scene.grants[0].whole.bytes = rig.load(&memory)?;
        match rig.outcome(racing)? {
            Ok(_) => {
                let has_landed = scene.grants[0].whole.bytes[FRINGE..][..length] == scene.local.bytes[..length];
                require!(has_landed, "a put succeeded, but was not in place when its grant ended");
            }
            Err(error) if error.code() == Code::Denied => {}
            Err(error) => return Err(rig.judge(error)),
        }
        scene.check(rig, "the end of a grant")?;

        // A newer grant may take the place of the old one, whose key must not reach it.
        scene.grants.push(Granted::new(rig, claim, length, BOTH)?);
        scene.local = Tracked::new(rig, scene.local.memory)?;
        [true, false].into_iter().try_for_each(|is_put| scene.deny(rig, all, is_put, "on a revoked grant"))?;
        let again = rig.attach(&grant.key).map_err(|error| error.code());
        require!(again == Err(Code::Denied), "attaching to a revoked grant ended with {again:?}");
        scene.carry_both_ways(rig, &[Step { grant: 1, ..all }, Step { grant: 2, here: length, ..all }], 1)
    })
}

pub(super) fn a_damaged_key_of_a_grant_is_refused(rig: &mut Rig) -> Check {
    on_each_claim(rig, 100, |rig, claim, length| {
        let mut scene = Scene::new(rig, claim, length, &[BOTH; 3])?;
        let sound = scene.grants[1].grant.key.as_bytes().to_vec();
        let key = |bytes: &[u8]| Key::new(bytes).unwrap_or(Key::EMPTY);
        let inverted: Vec<_> = sound.iter().map(|byte| !byte).collect();
        for damaged in [&[][..], &sound[..sound.len() / 2], &inverted, &vec![0; sound.len()]] {
            require!(rig.attach(&key(damaged)).is_err(), "the damaged key {damaged:02x?} was attached");
        }
        // A key may have bits that do not matter, but no change may lead it to other memory.
        for (at, bits) in (0..sound.len()).flat_map(|at| [(at, 1), (at, 3), (at, 0xff)]) {
            let mut changed = sound.clone();
            changed[at] ^= bits;
            let Ok(attachment) = rig.attach(&key(&changed)) else { continue };
            scene.grants[1].attachment = attachment;
            scene.local = Tracked::new(rig, scene.local.memory)?;
            let putting = scene.post(rig, &[Step { grant: 1, ..Step::first(length) }], true)?;
            if rig.outcome(putting)?.is_ok() {
                scene.grants[1].whole.bytes[FRINGE..][..length].copy_from_slice(&scene.local.bytes[..length]);
            }
            scene.check(rig, &format!("a put by a key whose byte {at} was changed"))?;
        }
        Ok(())
    })
}
