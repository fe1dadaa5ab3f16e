//! An initiator written from the protocol's specification, which can also break it.

use farlane::{Connection, Domain, Options, Region, Rights};
use serde_json::{Value, json};

use super::{MIB, patience};

pub const READ: u8 = 1;
pub const WRITE: u8 = 2;
pub const TRIM: u8 = 4;
pub const WRITE_ZEROES: u8 = 5;
pub const MAP: u8 = 6;

pub struct Raw {
    pub connection: Connection,
    pub domain: Domain,
    pub region: Region,
}

pub fn request(operation: u8, offset: u64, len: u64, memory: u64, carried: &[u8]) -> Vec<u8> {
    let mut bytes = vec![operation, 0];
    bytes.extend((carried.len() as u16).to_le_bytes());
    bytes.extend(7u32.to_le_bytes());
    bytes.extend([offset, len, memory].into_iter().flat_map(u64::to_le_bytes));
    bytes.extend(carried);
    bytes
}

impl Raw {
    pub fn connect(address: &str) -> Self {
        Self::connect_with(address, Options::new())
    }

    pub fn connect_with(address: &str, options: Options) -> Self {
        let domain = Domain::new().unwrap();
        let region = domain.allocate(MIB, Rights::REMOTE_READ | Rights::REMOTE_WRITE).unwrap();
        let options = options.greeting(r#"{"store":1}"#).timeout(patience());
        let mut connection = domain.connect_with(address, &options).unwrap();
        connection.set_timeout(Some(patience()));
        Self { connection, domain, region }
    }

    pub fn hear(&mut self) -> Value {
        serde_json::from_slice(&self.connection.receive().unwrap()).unwrap()
    }

    pub fn ask(&mut self, request: Value) -> Value {
        self.connection.send(request.to_string().as_bytes()).unwrap();
        self.hear()
    }

    pub fn configure(mut self, name: &str, queue: u64, generation: u64) -> Self {
        let request = json!({"request": "configure", "name": name, "queue": queue, "generation": generation, "from_the_future": 1});
        assert_eq!(self.ask(request)["response"], "configured");
        self
    }

    pub fn offer(&mut self, descriptor: farlane::Descriptor) -> Value {
        self.ask(json!({"request": "connect", "descriptor": descriptor.to_string()}))
    }

    pub fn start(mut self) -> Self {
        assert_eq!(self.offer(self.region.descriptor())["response"], "done");
        assert_eq!(self.ask(json!({"request": "start"}))["response"], "done");
        self
    }

    /// Sends one request, and gives the kind of its error, or "done".
    pub fn perform(&mut self, request: &[u8]) -> String {
        self.connection.send(request).unwrap();
        let reply = self.connection.receive().unwrap();
        assert_eq!(reply[4..8], 7u32.to_le_bytes());
        match reply[0] {
            1 => "done".into(),
            _ => serde_json::from_slice::<Value>(&reply[8..]).unwrap()["kind"]
                .as_str()
                .unwrap()
                .into(),
        }
    }
}
