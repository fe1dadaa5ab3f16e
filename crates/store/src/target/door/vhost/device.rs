//! What a front end sets up, message by message. No request is in flight meanwhile.

use std::fs::File;
use std::sync::Arc;

use vhost::vhost_user::message::*;
use vhost::vhost_user::{Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_queue::QueueT;

use super::block;
use super::journal::Journal;
use super::memory::Memory;
use super::ring::Ring;
use crate::limits::{MAX_DOOR_QUEUES, MAX_GUEST_REGIONS};
use crate::target::door::seat::Seat;

pub struct Device {
    seat: Arc<Seat>,
    pub features: u64,
    pub memory: Memory,
    pub journal: Option<Journal>,
    pub rings: Vec<Ring>,
    /// Kicks that are still watched, and so cannot be closed yet.
    pub old_kicks: Vec<File>,
}

fn failed(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::ReqHandlerError(std::io::Error::other(error))
}

const UNSUPPORTED: Error = Error::InvalidOperation("it is not supported");

impl Device {
    pub fn new(seat: Arc<Seat>) -> Self {
        let (features, memory, journal, rings, old_kicks) = Default::default();
        Self { seat, features, memory, journal, rings, old_kicks }
    }

    fn ring(&mut self, index: u32) -> Result<&mut Ring> {
        let index =
            Some(index as usize).filter(|&it| it < MAX_DOOR_QUEUES).ok_or(Error::InvalidParam)?;
        self.rings.resize_with(self.rings.len().max(index + 1), Ring::new);
        Ok(&mut self.rings[index])
    }

    /// The journal covers only the size that a ring had when it was started.
    fn stopped_ring(&mut self, index: u32) -> Result<&mut Ring> {
        let ring = self.ring(index)?;
        if ring.queue.ready() {
            Err(Error::InvalidOperation("the ring is running"))
        } else {
            Ok(ring)
        }
    }

    fn replace_kick(&mut self, index: u32, kick: Option<File>) -> Result<()> {
        let ring = self.ring(index)?;
        ring.is_watched = false;
        let old = std::mem::replace(&mut ring.kick, kick);
        self.old_kicks.extend(old);
        Ok(())
    }

    /// Unmapping gigabytes takes too long for a polling thread.
    fn replace_memory(&mut self, memory: Memory) {
        self.seat.volume.dispose(std::mem::replace(&mut self.memory, memory));
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.replace_memory(Memory::default());
    }
}

impl VhostUserBackendReqHandlerMut for Device {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.reset_device()
    }

    fn reset_device(&mut self) -> Result<()> {
        (0..self.rings.len() as u32).try_for_each(|index| self.get_vring_base(index).map(drop))
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(block::features(&self.seat) | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.features = features;
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        use VhostUserProtocolFeatures as Feature;
        Ok(Feature::MQ | Feature::CONFIG | Feature::INFLIGHT_SHMFD | Feature::CONFIGURE_MEM_SLOTS)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(MAX_DOOR_QUEUES as u64)
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        // Cloud Hypervisor before 2026 counts from where virtio-mmio has the configuration.
        let offset = if offset == 0x100 { 0 } else { offset };
        let range = offset as usize..offset as usize + size as usize;
        block::configuration(&self.seat).get(range).map(Vec::from).ok_or(Error::InvalidParam)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<vhost::VhostUserMemoryRegionBase>>> {
        let mut memory = Memory::default();
        regions
            .iter()
            .zip(files)
            .try_for_each(|(region, file)| memory.add(region, file))
            .map_err(failed)?;
        self.replace_memory(memory);
        Ok(None)
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(MAX_GUEST_REGIONS as u64)
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _: Option<bool>,
    ) -> Result<Option<vhost::VhostUserMemoryRegionBase>> {
        self.memory.add(region, file).map(|()| None).map_err(failed)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        self.memory.remove(region).map(|removed| self.seat.volume.dispose(removed)).map_err(failed)
    }

    fn get_inflight_fd(&mut self, asked: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        let (place, file) = Journal::create(asked).map_err(failed)?;
        self.set_inflight_fd(&place, file.try_clone().map_err(failed)?)?;
        Ok((place, file))
    }

    fn set_inflight_fd(&mut self, place: &VhostUserInflight, file: File) -> Result<()> {
        self.journal = Some(Journal::open(place, file).map_err(failed)?);
        Ok(())
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let size = size.try_into().map_err(failed)?;
        self.stopped_ring(index)?.queue.try_set_size(size).map_err(failed)
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        table: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let [table, used, available] =
            [table, used, available].map(|it| self.memory.translate(it).map_err(failed));
        let queue = &mut self.ring(index)?.queue;
        queue.try_set_desc_table_address(table?).map_err(failed)?;
        queue.try_set_used_ring_address(used?).map_err(failed)?;
        queue.try_set_avail_ring_address(available?).map_err(failed)
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.stopped_ring(index)?.queue.set_next_avail(base as u16);
        Ok(())
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.replace_kick(index, None)?;
        let ring = &mut self.rings[index as usize];
        if let Some(journal) = self.journal.as_ref().filter(|_| ring.queue.ready()) {
            journal.page(index as usize).stop();
        }
        ring.queue.set_ready(false);
        Ok(VhostUserVringState::new(index, ring.queue.next_avail().into()))
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        self.replace_kick(index.into(), Some(kick.ok_or(UNSUPPORTED)?))?;
        let (ring, journal) = (&mut self.rings[usize::from(index)], self.journal.as_ref());
        if !ring.queue.ready() {
            ring.queue.set_event_idx(self.features & block::EVENT_INDEX != 0);
            ring.start(&self.memory, journal.map(|it| it.page(index.into()))).map_err(failed)?;
        }
        Ok(())
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        let ring = self.ring(index.into())?;
        ring.call = call;
        if ring.queue.ready() {
            ring.interrupt();
        }
        Ok(())
    }

    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.ring(index).map(|ring| ring.is_disabled = !enable)
    }

    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Err(UNSUPPORTED)
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        Err(UNSUPPORTED)
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        Err(UNSUPPORTED)
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        Err(UNSUPPORTED)
    }

    fn check_device_state(&mut self) -> Result<()> {
        Err(UNSUPPORTED)
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        Err(UNSUPPORTED)
    }

    fn set_log_base(&mut self, _: &VhostUserLog, _: File) -> Result<()> {
        Err(UNSUPPORTED)
    }
}
