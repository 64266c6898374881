! A worker sends an array to itself.
!
!     gfortran $(pkg-config --variable=includedir laneway)/laneway.f90 hello.f90 $(pkg-config --libs laneway) -o hello

program hello
    use laneway
    implicit none
    integer(c_int64_t), parameter :: tag = 7
    real(c_double), target, asynchronous :: sent(3) = [1.5, 2.5, 3.5], received(8)
    type(c_ptr) :: context, worker
    type(laneway_bytes) :: address
    type(laneway_endpoint) :: peer
    type(laneway_outcome) :: outcome
    integer(c_int64_t) :: sending, receiving

    call check(laneway_open([c_null_ptr], 0_c_size_t, context))
    call check(laneway_worker_open(context, worker))
    call check(laneway_worker_address(worker, address))
    call check(laneway_connect(worker, address%data, address%length, peer))

    call check(laneway_receive(worker, LANEWAY_ANYONE, tag, LANEWAY_WHOLE_TAG, c_loc(received), c_sizeof(received), &
        laneway_options(timeout_ns=30 * 10_c_int64_t**9), receiving))
    call check(laneway_send(worker, peer, tag, c_loc(sent), c_sizeof(sent), request=sending))
    call check(laneway_wait(worker, sending))
    call check(laneway_wait(worker, receiving, outcome))
    print '(a, i0, a, *(f4.1))', 'tag ', outcome%value, ':', received(:outcome%length / c_sizeof(received(1)))

    call check(laneway_worker_close(worker))
    call check(laneway_close(context))

contains

    subroutine check(status)
        integer(c_int32_t), intent(in) :: status
        if (status < 0) error stop laneway_string(laneway_error_text())
    end subroutine
end program
