//! Allocates loopback ports that are unique across tests and processes.

use std::net::{Ipv4Addr, TcpStream};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Mutex;

/// Below the ephemeral range, so that no outgoing connection takes a port while its server is
/// starting or stopped.
const PORT_RANGE: Range<u16> = 12_000..32_000;
const BLOCK_SIZE: u16 = 100;

static ALLOCATOR: Mutex<PortAllocator> = Mutex::new(PortAllocator {
    unused_ports: 0..0,
    block_locks: Vec::new(),
});

struct PortAllocator {
    unused_ports: Range<u16>,
    /// One abstract socket for each reserved block. The kernel releases them when the process ends.
    block_locks: Vec<UnixDatagram>,
}

impl PortAllocator {
    fn reserve_block(&mut self) {
        let mut first_ports: Vec<_> = PORT_RANGE.step_by(BLOCK_SIZE.into()).collect();
        // A random order avoids the block of a process that has just ended, whose children may
        // still be exiting.
        fastrand::shuffle(&mut first_ports);
        for first_port in first_ports {
            let address =
                SocketAddr::from_abstract_name(format!("wholetrace-test-ports-{first_port}"));
            if let Ok(lock) = address.and_then(|address| UnixDatagram::bind_addr(&address)) {
                self.block_locks.push(lock);
                self.unused_ports = first_port..first_port + BLOCK_SIZE;
                return;
            }
        }
        panic!("cannot reserve a block of {BLOCK_SIZE} ports in {PORT_RANGE:?}");
    }
}

/// Returns a port on which nothing listens. It stays reserved until this process ends.
pub fn find_free_port() -> u16 {
    let mut allocator = ALLOCATOR.lock().unwrap();
    loop {
        match allocator.unused_ports.next() {
            // Probe by connecting, not binding: a child forked concurrently by another thread would
            // hold a bound port until its exec.
            Some(port) if TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() => return port,
            Some(_) => {}
            None => allocator.reserve_block(),
        }
    }
}
