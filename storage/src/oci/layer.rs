//! What a layer holds, by its media type and annotations.

use oci_client::manifest::OciDescriptor;

use crate::error::{ErrorKind, Result};
use crate::store::{Object, is_model_file, is_sha256};
use crate::weights::printable;

/// ModelPack's, the same from before it joined the CNCF, and ORAS's.
const PATH_ANNOTATIONS: [&str; 3] =
    ["org.cncf.model.filepath", "org.cnai.model.filepath", "org.opencontainers.image.title"];
/// ORAS sets this on a folder.
const UNPACK_ANNOTATION: &str = "io.deis.oras.content.unpack";

pub struct Layer {
    pub blob: Object,
    pub packing: Packing,
}

#[derive(Debug, PartialEq)]
pub enum Packing {
    /// The blob is one file.
    Raw {
        path: String,
    },
    Tar,
    Compressed(Compression),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Layer {
    /// `None` for a layer that cannot hold a model's files.
    pub fn new(descriptor: &OciDescriptor, is_image: bool) -> Result<Option<Self>> {
        let annotation = |name: &str| descriptor.annotations.as_ref()?.get(name);
        let (media_type, path) = (descriptor.media_type.as_str(), PATH_ANNOTATIONS.into_iter().find_map(annotation));
        if [".model.dataset.", ".model.code.", ".model.doc."].iter().any(|kind| media_type.contains(kind))
            && !path.is_some_and(|path| is_model_file(path))
        {
            return Ok(None);
        }
        // ORAS calls every file a tar layer, whatever is in it.
        let is_oras_file = !is_image
            && media_type == "application/vnd.oci.image.layer.v1.tar"
            && annotation(UNPACK_ANNOTATION).is_none()
            && annotation("org.opencontainers.image.title").is_some();
        let packing = match media_type.rsplit_once(".tar").map(|(_, suffix)| suffix).filter(|_| !is_oras_file) {
            Some("") => Packing::Tar,
            Some("+gzip" | ".gzip") => Packing::Compressed(Compression::Gzip),
            Some("+zstd" | ".zstd") => Packing::Compressed(Compression::Zstd),
            None if let Some(path) = path => Packing::Raw { path: path.clone() },
            None if !is_image => return Ok(None),
            _ => {
                return Err(ErrorKind::Unsupported.because(format!("a layer is of the type {}", printable(media_type))));
            }
        };
        match u64::try_from(descriptor.size) {
            Ok(size) if is_sha256(&descriptor.digest) => {
                Ok(Some(Self { blob: Object { key: descriptor.digest.clone(), size, etag: None }, packing }))
            }
            _ => Err(ErrorKind::Unsupported.because("a layer has a negative size, or a digest that is not a SHA-256")),
        }
    }
}
