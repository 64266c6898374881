! A collective that takes an array of counts, in a group of one.

program counts
    use laneway
    implicit none
    real(c_double), target, asynchronous :: input(3) = [1.5, 2.5, 3.5], output(3) = 0
    type(c_ptr) :: context, worker
    integer(c_int64_t) :: group, request

    if (laneway_open([c_null_ptr], 0_c_size_t, context) < 0) error stop 1
    if (laneway_worker_open(context, worker) < 0) error stop 2
    if (laneway_group_join(worker, "127.0.0.1:0" // c_null_char, 0_c_size_t, 1_c_size_t, group) < 0) error stop 3
    if (laneway_allgather_varying(worker, group, c_loc(input), c_loc(output), [2_c_size_t], LANEWAY_ELEMENT_F64, &
        request=request) < 0) error stop 4
    if (laneway_wait(worker, request) < 0) error stop 5
    print '(*(f4.1))', output
    if (laneway_worker_close(worker) < 0) error stop 6
    if (laneway_close(context) < 0) error stop 7
end program
