//! A program that uses an adapter through the stock library alone.

pub mod builders;
mod link;

use std::ffi::{CStr, c_void};
use std::ptr::{self, null_mut};
use std::time::{Duration, Instant};

use laneway_mlx5::ThreadDomain;
use laneway_mlx5::sys::{self as dv, mlx5dv_dc_init_attr, mlx5dv_qp_init_attr};
use laneway_verbs::sys::*;
use laneway_verbs::{Action, Owned, Remote, checked};
pub use link::*;
use mlx5_stand_in::Device;

pub const DC_KEY: u64 = 0x1122_3344_5566_7788;
pub const MEMORY: usize = 1 << 16;
pub const RECEIVES: usize = 15;
pub const ALL_RIGHTS: u32 =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

pub fn verbs() -> &'static Library {
    Library::get().unwrap()
}

#[derive(Clone, Copy)]
pub enum Data<'a> {
    Inline(&'a [u8]),
    At(ibv_sge),
}

#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub action: Action,
    pub data: Data<'a>,
    pub is_signalled: bool,
}

pub fn signalled(action: Action, data: Data) -> Work {
    Work { action, data, is_signalled: true }
}

/// An open device with one of everything but queue pairs.
pub struct Node {
    pub receives: Owned<ibv_srq>,
    pub sent: Owned<ibv_cq>,
    pub received: Owned<ibv_cq>,
    pub channel: Owned<ibv_comp_channel>,
    region: Owned<ibv_mr>,
    threads: ThreadDomain,
    protection: Owned<ibv_pd>,
    pub context: Owned<ibv_context>,
    memory: Vec<u64>,
    device: Device,
}

impl Node {
    pub fn open(device: Device) -> Node {
        let (verbs, mut count, mut memory) = (verbs(), 0, vec![0; MEMORY / 8]);
        let attr = ibv_srq_attr { max_wr: RECEIVES as u32, max_sge: 1, srq_limit: 0 };
        // SAFETY: each object is made from live ones, and is dropped before them.
        unsafe {
            let list = (verbs.ibv_get_device_list)(&mut count);
            let is_named = |found: &*mut ibv_device| {
                CStr::from_ptr((**found).name.as_ptr()).to_bytes() == device.name().as_bytes()
            };
            let found = (0..count as usize).map(|at| *list.add(at)).find(is_named).expect("the stand-in is loaded");
            let context = Owned::new((verbs.ibv_open_device)(found), verbs.ibv_close_device).unwrap();
            (verbs.ibv_free_device_list)(list);
            let protection = Owned::new((verbs.ibv_alloc_pd)(context.as_ptr()), verbs.ibv_dealloc_pd).unwrap();
            let channel = (verbs.ibv_create_comp_channel)(context.as_ptr());
            let completions = || (verbs.ibv_create_cq)(context.as_ptr(), 63, null_mut(), channel, 0);
            let receives =
                (verbs.ibv_create_srq)(protection.as_ptr(), &mut ibv_srq_init_attr { attr, ..Default::default() });
            let region = (verbs.ibv_reg_mr)(protection.as_ptr(), memory.as_mut_ptr().cast(), MEMORY, ALL_RIGHTS);
            Node {
                receives: Owned::new(receives, verbs.ibv_destroy_srq).unwrap(),
                sent: Owned::new(completions(), verbs.ibv_destroy_cq).unwrap(),
                received: Owned::new(completions(), verbs.ibv_destroy_cq).unwrap(),
                channel: Owned::new(channel, verbs.ibv_destroy_comp_channel).unwrap(),
                region: Owned::new(region, verbs.ibv_dereg_mr).unwrap(),
                threads: ThreadDomain::new(verbs, protection.as_ptr()).unwrap(),
                protection,
                context,
                memory,
                device,
            }
        }
    }

    /// Registers the memory again, and gives the key with its region.
    pub fn register(&self, rights: u32) -> (u32, Owned<ibv_mr>) {
        // SAFETY: the region is dropped before the node.
        unsafe {
            let region =
                (verbs().ibv_reg_mr)(self.protection.as_ptr(), self.memory.as_ptr() as *mut c_void, MEMORY, rights);
            let region = Owned::new(region, verbs().ibv_dereg_mr).unwrap();
            ((*region.as_ptr()).rkey, region)
        }
    }

    pub fn local(&self, offset: usize, length: usize) -> ibv_sge {
        // SAFETY: the region is live.
        let region = unsafe { *self.region.as_ptr() };
        ibv_sge { addr: (region.addr as usize + offset) as u64, length: length as u32, lkey: region.lkey }
    }

    pub fn remote(&self, offset: usize) -> Remote {
        // SAFETY: the region is live.
        Remote { address: self.local(offset, 0).addr, key: unsafe { (*self.region.as_ptr()).rkey } }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= MEMORY);
        // SAFETY: the bytes are within the memory, which is never borrowed.
        unsafe { ptr::copy(bytes.as_ptr(), self.local(offset, 0).addr as *mut u8, bytes.len()) };
    }

    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        assert!(offset + length <= MEMORY);
        // SAFETY: the bytes are within the memory, and the adapter has finished with them.
        unsafe { std::slice::from_raw_parts(self.local(offset, 0).addr as *const u8, length) }.to_vec()
    }

    /// Posts a receive, which is called by its offset.
    pub fn expect(&self, offset: usize, length: usize) {
        let mut local = self.local(offset, length);
        let mut request = ibv_recv_wr { wr_id: offset as u64, sg_list: &mut local, num_sge: 1, ..Default::default() };
        // SAFETY: the queue and the memory are live.
        let status =
            unsafe { self.calls().post_srq_recv.unwrap()(self.receives.as_ptr(), &mut request, &mut null_mut()) };
        checked(status).unwrap();
    }

    pub fn calls(&self) -> &ibv_context_ops {
        // SAFETY: the context is open.
        unsafe { &(*self.context.as_ptr()).ops }
    }

    pub fn poll(&self, queue: &Owned<ibv_cq>) -> Option<ibv_wc> {
        let mut completion = ibv_wc::default();
        // SAFETY: the queue is live.
        let count = unsafe { self.calls().poll_cq.unwrap()(queue.as_ptr(), 1, &mut completion) };
        assert!(count >= 0, "the library cannot read a completion");
        (count == 1).then_some(completion)
    }

    #[track_caller]
    pub fn wait(&self, queue: &Owned<ibv_cq>) -> ibv_wc {
        eventually(|| self.poll(queue))
    }

    fn make(&self, dc_type: u32) -> Owned<ibv_qp> {
        let mut wanted = ibv_qp_init_attr_ex {
            send_cq: self.sent.as_ptr(),
            recv_cq: self.received.as_ptr(),
            srq: if dc_type == dv::MLX5DV_DCTYPE_DCI { null_mut() } else { self.receives.as_ptr() },
            qp_type: if dc_type == 0 { IBV_QPT_RC } else { IBV_QPT_DRIVER },
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: self.threads.as_ptr(),
            ..Default::default()
        };
        if dc_type != dv::MLX5DV_DCTYPE_DCT {
            wanted.cap = ibv_qp_cap { max_send_wr: 32, max_send_sge: 1, max_inline_data: 400, ..Default::default() };
            (wanted.comp_mask, wanted.send_ops_flags) = (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, 0x7d);
        }
        let mut own = mlx5dv_qp_init_attr {
            comp_mask: if dc_type == 0 { 0 } else { dv::MLX5DV_QP_INIT_ATTR_MASK_DC },
            dc_init_attr: mlx5dv_dc_init_attr { dc_type, dct_access_key: DC_KEY },
            ..Default::default()
        };
        let create = dv::Library::get().unwrap().mlx5dv_create_qp;
        // SAFETY: the queue pair is dropped before the node.
        unsafe { Owned::new(create(self.context.as_ptr(), &mut wanted, &mut own), verbs().ibv_destroy_qp) }.unwrap()
    }

    fn route(&self) -> ibv_ah_attr {
        let grh = ibv_global_route {
            dgid: ibv_gid(self.device.gid()),
            flow_label: 0x5_4321,
            hop_limit: 9,
            ..Default::default()
        };
        ibv_ah_attr {
            grh,
            dlid: self.device.lid(),
            sl: 3,
            is_global: self.device.is_roce().into(),
            port_num: 1,
            ..Default::default()
        }
    }
}

#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        assert!(Instant::now() < deadline, "nothing came");
        if let Some(found) = look() {
            return found;
        }
    }
}

/// Whether a descriptor is readable within that many milliseconds.
pub fn is_readable(descriptor: i32, wait: i32) -> bool {
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 }, 1, wait) == 1 }
}

impl Node {
    /// Takes an event from the completion channel if one comes within that many milliseconds.
    pub fn take_event(&self, wait: i32) -> bool {
        let mut queue = null_mut();
        // SAFETY: the channel is live, and names a live queue.
        unsafe {
            let has_come = is_readable((*self.channel.as_ptr()).fd, wait);
            if has_come {
                checked((verbs().ibv_get_cq_event)(self.channel.as_ptr(), &mut queue, &mut null_mut())).unwrap();
                (verbs().ibv_ack_cq_events)(queue, 1);
            }
            has_come
        }
    }
}
