//! An NVMe host over TCP.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpStream;

use super::{Client, Op, Reply, number};

pub const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";
pub const HOST: &str = "nqn.2026-12.example:host";

pub fn nqn(volume: &str) -> String {
    format!("nqn.2026-12.io.farlane:{volume}")
}

#[derive(Clone)]
pub struct Command {
    pub bytes: [u8; 64],
    given: Vec<u8>,
}

impl Command {
    /// `words` start at word 10.
    pub fn new(opcode: u8, namespace: u32, words: &[u32]) -> Self {
        let mut bytes = [0; 64];
        (bytes[0], bytes[1], bytes[39]) = (opcode, 0x40, 0x5a);
        bytes[4..8].copy_from_slice(&namespace.to_le_bytes());
        bytes[40..]
            .chunks_mut(4)
            .zip(words)
            .for_each(|(to, word)| to.copy_from_slice(&word.to_le_bytes()));
        Self { bytes, given: Vec::new() }
    }

    pub fn wanting(mut self, len: usize) -> Self {
        self.bytes[32..36].copy_from_slice(&(len as u32).to_le_bytes());
        self
    }

    /// Up to 8 KiB go in its capsule.
    pub fn giving(mut self, given: Vec<u8>) -> Self {
        self.bytes[39] = if given.len() <= 8192 { 0x01 } else { 0x5a };
        Self { given: given.clone(), ..self.wanting(given.len()) }
    }

    pub fn blocks(opcode: u8, offset: u64, len: usize) -> Self {
        let first = offset / 512;
        Self::new(opcode, 1, &[first as u32, (first >> 32) as u32, (len / 512 - 1) as u32])
    }

    pub fn deallocate(ranges: &[(u64, u64)]) -> Self {
        let extent =
            |&(offset, len): &(u64, u64)| [(len / 512) << 32, offset / 512].map(u64::to_le_bytes);
        Self::new(9, 1, &[ranges.len() as u32 - 1, 4])
            .giving(ranges.iter().flat_map(extent).flatten().collect())
    }
}

/// A connection, with both digests on.
pub struct NvmeQueue {
    pub socket: TcpStream,
    /// The data of each unanswered command, which it gives or has got.
    open: HashMap<u16, Vec<u8>>,
    last_id: u16,
    /// Of the last completion.
    pub result: u64,
    /// Flips the digest of the next data.
    pub spoils_data: bool,
    /// The size that it asks for.
    pub entries: u32,
}

fn digest(bytes: &[u8]) -> [u8; 4] {
    static TABLE: std::sync::LazyLock<Vec<u32>> = std::sync::LazyLock::new(|| {
        (0..256)
            .map(|byte| (0..8).fold(byte, |crc, _| crc >> 1 ^ ((crc & 1) * 0x82f6_3b78)))
            .collect()
    });
    let crc =
        bytes.iter().fold(!0, |crc: u32, &byte| crc >> 8 ^ TABLE[usize::from(crc as u8 ^ byte)]);
    (!crc).to_le_bytes()
}

impl NvmeQueue {
    /// It wants data at multiples of 32 bytes, and its ids use all 16 bits.
    pub fn new(address: &str) -> Self {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.set_nodelay(true).unwrap();
        let mut pdu = [0; 128];
        pdu[..12].copy_from_slice(&[0, 0, 128, 0, 128, 0, 0, 0, 0, 0, 7, 3]);
        socket.write_all(&pdu).and_then(|()| socket.read_exact(&mut pdu)).unwrap();
        assert_eq!(pdu[..12], [1, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, 3]);
        Self {
            socket,
            open: HashMap::new(),
            last_id: 0xfff0,
            result: 0,
            spoils_data: false,
            entries: 128,
        }
    }

    pub fn connect(
        &mut self,
        host: &str,
        subsystem: &str,
        (controller, queue): (u16, u16),
        keep_alive: u32,
    ) -> Result<u16, u32> {
        let mut data = vec![0; 1024];
        data[16..18].copy_from_slice(&controller.to_le_bytes());
        data[256..][..subsystem.len()].copy_from_slice(subsystem.as_bytes());
        data[512..][..host.len()].copy_from_slice(host.as_bytes());
        self.ask(
            Command::new(0x7f, 1, &[u32::from(queue) << 16, self.entries - 1, keep_alive])
                .giving(data),
        )?;
        Ok(self.result as u16)
    }

    /// An enabled controller's admin queue, and the controller's id.
    pub fn admin(
        address: &str,
        host: &str,
        subsystem: &str,
        keep_alive: u32,
    ) -> Result<(Self, u16), u32> {
        let mut queue = Self::new(address);
        let id = queue.connect(host, subsystem, (0xffff, 0), keep_alive)?;
        queue.configure(1).map(|_| (queue, id))
    }

    pub fn configure(&mut self, bits: u32) -> Reply {
        self.ask(Command::new(0x7f, 0, &[0, 0x14, 0x46_0000 | bits]))
    }

    pub fn identify(&mut self, what: u32, namespace: u32) -> Reply {
        self.ask(Command::new(6, namespace, &[what]).wanting(4096))
    }

    pub fn pdu(&mut self, kind: u8, flags: u8, header: &[u8], data: &[u8]) -> Vec<u8> {
        let (sealed, has_data) = (8 + header.len() as u8 + 4, u8::from(!data.is_empty()));
        let len = u32::from(sealed + 4 * has_data) + data.len() as u32;
        let start = [kind, flags | 1 | (2 * has_data), sealed - 4, sealed * has_data];
        let header = [&start, &len.to_le_bytes(), header].concat();
        let mut trailer = digest(data);
        trailer[0] ^= u8::from(has_data == 1 && std::mem::take(&mut self.spoils_data));
        [&header[..], &digest(&header), data, &trailer[..usize::from(4 * has_data)]].concat()
    }

    pub fn submit(&mut self, Command { mut bytes, given }: Command) -> u16 {
        self.last_id = self.last_id.wrapping_add(1);
        bytes[2..4].copy_from_slice(&self.last_id.to_le_bytes());
        let pdu = self.pdu(4, 0, &bytes, if bytes[39] == 1 { &given } else { &[] });
        self.socket.write_all(&pdu).unwrap();
        self.open.insert(self.last_id, given);
        self.last_id
    }

    /// The next PDU, with its digests checked.
    pub fn next(&mut self) -> Vec<u8> {
        let mut pdu = vec![0; 8];
        self.socket.read_exact(&mut pdu).unwrap();
        pdu.resize(number(&pdu[4..]) as usize, 0);
        self.socket.read_exact(&mut pdu[8..]).unwrap();
        if pdu[0] != 3 {
            assert_eq!(pdu[24..28], digest(&pdu[..24]));
        }
        pdu
    }

    pub fn complete(&mut self) -> Reply {
        let mut got = Vec::new();
        loop {
            let pdu = self.next();
            match pdu[0] {
                5 => {
                    self.result = number(&pdu[8..16]);
                    self.open.remove(&(number(&pdu[20..22]) as u16)).unwrap();
                    let status = number(&pdu[22..24]) as u32 >> 1 & 0x7ff;
                    return if status == 0 { Ok(got) } else { Err(status) };
                }
                7 => {
                    let (data, trailer) = pdu[32..].split_at(number(&pdu[16..20]) as usize);
                    assert_eq!((pdu[1], pdu[3], trailer), (7, 32, &digest(data)[..]));
                    got = data.into();
                }
                9 => {
                    let given = self.open[&(number(&pdu[8..10]) as u16)].clone();
                    assert_eq!(number(&pdu[12..20]), (given.len() as u64) << 32);
                    for (index, part) in given.chunks(100_000).enumerate() {
                        let place =
                            [index as u32 * 100_000, part.len() as u32, 0].map(u32::to_le_bytes);
                        let flags = if index + 1 == given.len().div_ceil(100_000) { 4 } else { 0 };
                        let pdu =
                            self.pdu(6, flags, &[&pdu[8..12], place.as_flattened()].concat(), part);
                        self.socket.write_all(&pdu).unwrap();
                    }
                }
                _ => panic!("{pdu:?}"),
            }
        }
    }

    pub fn ask(&mut self, command: Command) -> Reply {
        self.submit(command);
        self.complete()
    }
}

pub struct Nvme {
    pub admin: NvmeQueue,
    pub io: NvmeQueue,
    pub controller: u16,
}

impl Nvme {
    pub fn open(address: &str, volume: &str) -> Self {
        let (admin, controller) = NvmeQueue::admin(address, HOST, &nqn(volume), 0).unwrap();
        let mut io = NvmeQueue::new(address);
        io.connect(HOST, &nqn(volume), (controller, 1), 0).unwrap();
        Self { admin, io, controller }
    }
}

impl Client for Nvme {
    fn send(&mut self, op: Op) {
        self.io.submit(match op {
            Op::Read(offset, len) => Command::blocks(2, offset, len).wanting(len),
            Op::Write(offset, data) => Command::blocks(1, offset, data.len()).giving(data),
            Op::Flush => Command::new(0, 1, &[]),
            Op::Trim(offset, len) => Command::deallocate(&[(offset, len)]),
            Op::Zero(offset, len) => Command::blocks(8, offset, len as usize),
        });
    }

    fn receive(&mut self) -> Reply {
        self.io.complete()
    }

    fn is_read_only(&mut self) -> bool {
        self.admin.identify(0, 1).unwrap()[99] == 1
    }
}
