//! `oci://REGISTRY/REPOSITORY:TAG`: an artifact whose layers are files or archives, or an image with a model in /models.

mod archive;
mod layer;
mod login;
mod reader;
mod registry;
mod tree;

use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use oci_client::manifest::{IMAGE_CONFIG_MEDIA_TYPE, IMAGE_DOCKER_CONFIG_MEDIA_TYPE, OciImageManifest};
use shardwright_download::Observer;

use crate::error::{ErrorKind, Result};
use crate::store::{File, Files, Store};
pub use archive::Keep;
use archive::Scan;
use layer::{Layer, Packing};
pub use registry::Repository;
use tree::{Entry, Tree};

/// Where KServe's modelcar images have the model.
const IMAGE_FOLDER: &str = "models";
const MAX_LAYERS: usize = 4096;
const CONCURRENT_LISTINGS: usize = 8;

/// The model's files. Of a plain archive only the headers are read, but a compressed one has to be read whole.
pub async fn files(
    store: &Arc<dyn Store>,
    manifest: &OciImageManifest,
    keep: Keep,
    observer: &dyn Observer,
) -> Result<Files> {
    if manifest.layers.len() > MAX_LAYERS {
        return Err(ErrorKind::Unsupported.because(format!("it has more than {MAX_LAYERS} layers")));
    }
    let is_image = manifest.artifact_type.is_none()
        && [IMAGE_CONFIG_MEDIA_TYPE, IMAGE_DOCKER_CONFIG_MEDIA_TYPE].contains(&manifest.config.media_type.as_str());
    let layers = manifest.layers.iter().filter_map(|layer| Layer::new(layer, is_image).transpose());
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let scan = Scan::new(store.clone(), keep, is_image.then_some(IMAGE_FOLDER), &layers)?;

    let listings = layers.iter().map(|layer| {
        let entries = async {
            match &layer.packing {
                Packing::Raw { path } => Ok(vec![(path.clone(), Entry::File(File::whole(layer.blob.clone())))]),
                Packing::Tar => scan.list(&layer.blob).await,
                Packing::Compressed(format) => scan.unpack(&layer.blob, *format, observer).await,
            }
        };
        entries.boxed()
    });
    let mut listings = stream::iter(Vec::from_iter(listings)).buffered(CONCURRENT_LISTINGS);
    let mut tree = Tree::default();
    while let Some(entries) = listings.try_next().await? {
        tree.apply(entries);
    }
    let files = tree.into_model(is_image.then_some(IMAGE_FOLDER))?;
    if is_image && files.is_empty() {
        return Err(ErrorKind::NotFound.because(format!("it is an image, and has no files in /{IMAGE_FOLDER}")));
    }
    Ok(files)
}
