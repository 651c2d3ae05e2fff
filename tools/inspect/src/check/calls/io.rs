//! The functions that pass buffers to the kernel or to a stream.
//!
//! A whole buffer must be the program's, however little of it the call happens to use.

use std::ffi::{c_int, c_uint, c_void};

use libc::{FILE, iovec, msghdr};

use super::call::{ANY, Bytes, Call, Text, checked};

type Any = *mut c_void;

impl Call {
    /// A null pointer or an impossible count is for the kernel to refuse.
    unsafe fn each_part(self, parts: *const iovec, count: usize, check: impl Fn(Bytes, usize)) {
        if parts.is_null() || count > libc::UIO_MAXIOV as usize {
            return;
        }
        self.reads(parts, count);
        for index in 0..count {
            // SAFETY: the program has passed so many.
            let part = unsafe { parts.add(index).read_unaligned() };
            check(part.iov_base.cast(), part.iov_len);
        }
    }

    unsafe fn scatters(self, parts: *const iovec, count: usize) {
        // SAFETY: by the caller's contract.
        unsafe { self.each_part(parts, count, |to, len| self.writes(to, len)) }
    }

    unsafe fn gathers(self, parts: *const iovec, count: usize) {
        // SAFETY: by the caller's contract.
        unsafe { self.each_part(parts, count, |from, len| self.sends(from, len)) }
    }

    unsafe fn message(self, message: *const msghdr) -> Option<msghdr> {
        self.reads(message, 1);
        // SAFETY: the program has passed one.
        (!message.is_null()).then(|| unsafe { message.read_unaligned() })
    }
}

checked! {
  [
    read, __read_chk(file: c_int, to: Bytes, len: usize) -> isize: writes(to, len);
    pread, __pread_chk(file: c_int, to: Bytes, len: usize, at: i64) -> isize: writes(to, len);
    pread64, __pread64_chk(file: c_int, to: Bytes, len: usize, at: i64) -> isize: writes(to, len);
    getcwd, __getcwd_chk(to: Bytes, len: usize) -> Bytes: writes(to, len);
  ]

    original;

    fn write(file: c_int, from: Bytes, len: usize) -> isize {
        Call("write").sends(from, len);
        original(file, from, len)
    }

    fn pwrite(file: c_int, from: Bytes, len: usize, at: i64) -> isize {
        Call("pwrite").sends(from, len);
        original(file, from, len, at)
    }

    fn pwrite64(file: c_int, from: Bytes, len: usize, at: i64) -> isize {
        Call("pwrite").sends(from, len);
        original(file, from, len, at)
    }

    fn readv(file: c_int, parts: *const iovec, count: c_int) -> isize {
        Call("readv").scatters(parts, count as usize);
        original(file, parts, count)
    }

    fn preadv(file: c_int, parts: *const iovec, count: c_int, at: i64) -> isize {
        Call("preadv").scatters(parts, count as usize);
        original(file, parts, count, at)
    }

    fn preadv64(file: c_int, parts: *const iovec, count: c_int, at: i64) -> isize {
        Call("preadv").scatters(parts, count as usize);
        original(file, parts, count, at)
    }

    fn writev(file: c_int, parts: *const iovec, count: c_int) -> isize {
        Call("writev").gathers(parts, count as usize);
        original(file, parts, count)
    }

    fn pwritev(file: c_int, parts: *const iovec, count: c_int, at: i64) -> isize {
        Call("pwritev").gathers(parts, count as usize);
        original(file, parts, count, at)
    }

    fn pwritev64(file: c_int, parts: *const iovec, count: c_int, at: i64) -> isize {
        Call("pwritev").gathers(parts, count as usize);
        original(file, parts, count, at)
    }

    fn recv(socket: c_int, to: Bytes, len: usize, flags: c_int) -> isize {
        Call("recv").writes(to, len);
        original(socket, to, len, flags)
    }

    fn __recv_chk(socket: c_int, to: Bytes, len: usize, room: usize, flags: c_int) -> isize {
        Call("recv").writes(to, len);
        original(socket, to, len, room, flags)
    }

    fn recvfrom(socket: c_int, to: Bytes, len: usize, flags: c_int, peer: Any, peer_len: Any) -> isize {
        Call("recvfrom").writes(to, len);
        original(socket, to, len, flags, peer, peer_len)
    }

    fn __recvfrom_chk(
        socket: c_int, to: Bytes, len: usize, room: usize, flags: c_int, peer: Any, peer_len: Any
    ) -> isize {
        Call("recvfrom").writes(to, len);
        original(socket, to, len, room, flags, peer, peer_len)
    }

    fn recvmsg(socket: c_int, message: *mut msghdr, flags: c_int) -> isize {
        let call = Call("recvmsg");
        if let Some(message) = call.message(message) {
            call.scatters(message.msg_iov, message.msg_iovlen);
            call.writes(message.msg_name.cast::<u8>(), message.msg_namelen as usize);
            call.writes(message.msg_control.cast::<u8>(), message.msg_controllen);
        }
        original(socket, message, flags)
    }

    fn send(socket: c_int, from: Bytes, len: usize, flags: c_int) -> isize {
        Call("send").sends(from, len);
        original(socket, from, len, flags)
    }

    fn sendto(socket: c_int, from: Bytes, len: usize, flags: c_int, peer: Bytes, peer_len: c_uint) -> isize {
        Call("sendto").sends(from, len);
        Call("sendto").reads(peer, peer_len as usize);
        original(socket, from, len, flags, peer, peer_len)
    }

    fn sendmsg(socket: c_int, message: *const msghdr, flags: c_int) -> isize {
        let call = Call("sendmsg");
        if let Some(message) = call.message(message) {
            call.gathers(message.msg_iov, message.msg_iovlen);
            call.reads(message.msg_name.cast::<u8>(), message.msg_namelen as usize);
            call.reads(message.msg_control.cast::<u8>(), message.msg_controllen);
        }
        original(socket, message, flags)
    }

    fn connect(socket: c_int, peer: Bytes, len: c_uint) -> c_int {
        Call("connect").reads(peer, len as usize);
        original(socket, peer, len)
    }

    fn bind(socket: c_int, address: Bytes, len: c_uint) -> c_int {
        Call("bind").reads(address, len as usize);
        original(socket, address, len)
    }

    fn fread(to: Bytes, size: usize, count: usize, stream: *mut FILE) -> usize {
        Call("fread").writes(to, size.saturating_mul(count));
        original(to, size, count, stream)
    }

    fn fread_unlocked(to: Bytes, size: usize, count: usize, stream: *mut FILE) -> usize {
        Call("fread_unlocked").writes(to, size.saturating_mul(count));
        original(to, size, count, stream)
    }

    fn __fread_chk(to: Bytes, room: usize, size: usize, count: usize, stream: *mut FILE) -> usize {
        Call("fread").writes(to, size.saturating_mul(count));
        original(to, room, size, count, stream)
    }

    fn fgets(to: Bytes, len: c_int, stream: *mut FILE) -> Bytes {
        Call("fgets").writes(to, len.max(0) as usize);
        original(to, len, stream)
    }

    fn __fgets_chk(to: Bytes, room: usize, len: c_int, stream: *mut FILE) -> Bytes {
        Call("fgets").writes(to, len.max(0) as usize);
        original(to, room, len, stream)
    }

    fn fwrite(from: Bytes, size: usize, count: usize, stream: *mut FILE) -> usize {
        Call("fwrite").sends(from, size.saturating_mul(count));
        original(from, size, count, stream)
    }

    fn fwrite_unlocked(from: Bytes, size: usize, count: usize, stream: *mut FILE) -> usize {
        Call("fwrite_unlocked").sends(from, size.saturating_mul(count));
        original(from, size, count, stream)
    }

    fn puts(text: Text) -> c_int {
        Call("puts").prints_string(text, ANY);
        original(text)
    }

    fn fputs(text: Text, stream: *mut FILE) -> c_int {
        Call("fputs").prints_string(text, ANY);
        original(text, stream)
    }

    fn fputs_unlocked(text: Text, stream: *mut FILE) -> c_int {
        Call("fputs_unlocked").prints_string(text, ANY);
        original(text, stream)
    }
}
