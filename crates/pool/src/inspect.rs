//! Looking into a pool of any kind, as a reader, while its writer goes on.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::disk::draft;
use crate::error::During;
use crate::format::{self, IMAGE, PAGE};
use crate::image::Image;
use crate::{Dangling, Error, Kind, Options, Result, heap, journal, names};

/// A report lists so many dangling pointers, and counts the rest.
const LISTED: usize = 100;

/// What a pool's header and roots say.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Info {
    /// 32 hexadecimal digits, which its snapshots share.
    pub id: String,
    /// The version of its format.
    pub format: u32,
    /// How it holds its references.
    pub kind: Kind,
    /// The top 16 bits of a reference into it.
    pub tag: u16,
    /// Where it is mapped, if it is pinned.
    pub address: Option<u64>,
    /// It counts the commits, from 1.
    pub generation: u64,
    /// The bytes of its image.
    pub size: u64,
    /// Those that are allocated.
    pub used: u64,
    /// Its log is empty, as when its writer has closed it.
    pub clean: bool,
    /// In the order of their names.
    pub roots: Vec<RootInfo>,
}

/// One of a pool's roots.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct RootInfo {
    /// Its name.
    pub name: String,
    /// The program's layout version.
    pub layout: u32,
}

/// What [`check`] found in a pool whose pages and heap are sound.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The commit that was checked.
    pub generation: u64,
    /// How many objects are allocated.
    pub objects: u64,
    /// How many words look like pointers that no later run can follow.
    pub dangling: u64,
    /// The first hundred of them.
    pub first_dangling: Vec<Dangling>,
}

fn read(path: &Path) -> Result<Image> {
    Image::open(path, None, &Options::new().read_only(true))
}

/// Describes a pool.
pub fn info(path: impl AsRef<Path>) -> Result<Info> {
    describe(&read(path.as_ref())?)
}

fn describe(image: &Image) -> Result<Info> {
    let (identity, kind) = (image.identity(), image.identity().kind());
    let describe = |root: names::Named| RootInfo {
        name: String::from_utf8_lossy(&root.name).into(),
        layout: root.layout,
    };
    let mut roots =
        names::roots(image).map(|root| root.map(describe)).collect::<Result<Vec<_>>>()?;
    roots.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Info {
        id: format!("{:032x}", u128::from_be_bytes(identity.id)),
        format: format::VERSION,
        kind,
        tag: identity.tag,
        address: (kind == Kind::Pinned).then_some(identity.home),
        generation: image.generation(),
        size: image.memory.len(),
        used: heap::used(&image.memory)?,
        clean: image.journal.is_clean(),
        roots,
    })
}

/// Reads all of a pool: its pages against their digest, its heap, and its pointers.
pub fn check(path: impl AsRef<Path>) -> Result<Report> {
    let image = read(path.as_ref())?;
    check_digest(&image)?;
    let (generation, objects) = (describe(&image)?.generation, heap::check(&image.memory)?);
    let mut report = Report { generation, objects, dangling: 0, first_dangling: Vec::new() };
    image.audit(false, |word| {
        report.dangling += 1;
        report.first_dangling.extend((report.first_dangling.len() < LISTED).then_some(word));
    })?;
    Ok(report)
}

fn check_digest(image: &Image) -> Result<()> {
    let pages = (IMAGE..image.memory.len()).step_by(PAGE as usize);
    let hashes = pages.map(|at| format::hash_page(at, image.memory.bytes(at..at + PAGE)));
    if hashes.fold(0, u64::wrapping_add) == image.journal.latest.digest {
        Ok(())
    } else {
        Err(Error::damaged("its pages are not what was committed"))
    }
}

/// Copies a pool's latest commit to a new file, which can take its place. It replaces nothing.
pub fn snapshot(path: impl AsRef<Path>, copy: impl AsRef<Path>) -> Result<Info> {
    let image = read(path.as_ref())?;
    check_digest(&image)?;
    let mode = image.journal.disk.file.metadata().during("examine the pool")?.permissions().mode();
    let (identity, memory) = (*image.identity(), image.memory.bytes(0..image.memory.len()));
    draft::create(copy.as_ref(), mode & 0o777, |disk| {
        journal::format(disk, identity, image.journal.latest, memory)
    })
    .during("create the snapshot")?;
    describe(&image).map(|info| Info { clean: true, ..info })
}
