//! The functions that Open MPI does not call. Another library in its process may be linked to them, and must still load.

use crate::abi::*;

/// None reads its arguments, which in C the caller takes away.
macro_rules! unsupported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            crate::log::fault(&concat!("Laneway's libucc has no ", stringify!($name), "; coll_ucc_enable=0 brings UCC's back"));
            UCC_ERR_NOT_SUPPORTED
        }
    )*};
}

unsupported! {
    ucc_lib_config_print ucc_context_config_print ucc_context_get_attr
    ucc_dt_create_generic ucc_dt_destroy ucc_mem_map ucc_mem_unmap
    ucc_team_get_attr ucc_team_create_from_parent ucc_collective_init_and_post ucc_collective_triggered_post
    ucc_ee_create ucc_ee_destroy ucc_ee_get_event ucc_ee_ack_event ucc_ee_set_event ucc_ee_wait
}
