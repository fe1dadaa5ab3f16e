//! What the dynamic linker has loaded.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::{ptr, slice};

pub struct Object {
    /// Its file's name, which is empty for the program.
    pub name: Vec<u8>,
    /// Its readable segments, in order.
    pub segments: Vec<Range<u64>>,
}

impl Object {
    pub fn span(&self) -> Range<u64> {
        let ends = self.segments.first().zip(self.segments.last());
        ends.map_or(0..0, |(first, last)| first.start..last.end)
    }
}

/// The program is the first.
pub fn objects() -> Vec<Object> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
        // SAFETY: the dynamic linker describes an object, and passes `list` on.
        let (info, path, headers, list) = unsafe {
            let info = &*info;
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (info, CStr::from_ptr(info.dlpi_name), headers, &mut *list.cast::<Vec<Object>>())
        };
        let segments = headers
            .iter()
            .filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_R != 0)
            .map(|it| info.dlpi_addr + it.p_vaddr..info.dlpi_addr + it.p_vaddr + it.p_memsz);
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        list.push(Object { name: name.into(), segments: segments.collect() });
        0
    }
    let mut list = Vec::new();
    // SAFETY: `add` takes such a list.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut list).cast()) };
    list
}

/// The bytes of the definition that the program uses for a name.
pub fn symbol(name: &CStr) -> Option<Range<u64>> {
    const RTLD_DL_SYMENT: c_int = 1;
    // SAFETY: zeros are a `Dl_info`, and on success `dladdr1` gives an entry of a symbol table.
    unsafe {
        let (address, mut info) =
            (libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()), std::mem::zeroed());
        let mut entry = ptr::null_mut::<c_void>();
        libc::dladdr1(address, &raw mut info, &raw mut entry, RTLD_DL_SYMENT);
        let size = entry.cast::<libc::Elf64_Sym>().as_ref()?.st_size;
        Some(address.addr() as u64..address.addr() as u64 + size)
    }
}
