//! A GPT-2 checkpoint on the device.

use std::path::PathBuf;
use std::process::Command;

use highwater::{Buffer, DType, Pool};
use safetensors::SafeTensors;

use crate::Result;

const URL: &str = "https://huggingface.co/distilbert/distilgpt2/resolve/main/model.safetensors";

pub fn fetch() -> Result<PathBuf> {
    let path = std::env::temp_dir().join("distilgpt2.safetensors");
    if !path.exists() {
        let partial = path.with_extension("part");
        let status =
            Command::new("curl").args(["--fail", "--location", "--progress-bar", URL, "-o"]).arg(&partial).status();
        if !status.map_err(|error| format!("cannot run curl: {error}"))?.success() {
            return Err(format!("cannot fetch {URL}: download it, and give its path").into());
        }
        std::fs::rename(partial, &path)?;
    }
    Ok(path)
}

pub struct Model<'a> {
    /// The bytes of all tensors, as the file has them.
    pub data: &'a [u8],
    tensors: Vec<(String, Buffer, &'a [u8])>,
    /// A key and a value for each layer.
    pub cached_tensors: u64,
    /// What one token takes in one of those.
    pub row_bytes: u64,
    pub context_tokens: u64,
}

impl<'a> Model<'a> {
    /// One allocation and one upload, cut into a buffer for each tensor.
    pub fn load(file: &'a [u8], pool: &Pool) -> Result<Self> {
        let (header_bytes, metadata) = SafeTensors::read_metadata(file)?;
        let (data, infos) = (&file[size_of::<u64>() + header_bytes..], Vec::from_iter(metadata.tensors()));
        let mut whole = pool.alloc(data.len() as u64)?;
        whole.write(0, data)?;
        let ranges =
            Vec::from_iter(infos.iter().map(|(_, info)| info.data_offsets.0 as u64..info.data_offsets.1 as u64));
        let tensors = infos.iter().zip(whole.split_ranges(&ranges)?);
        let tensors =
            tensors.map(|((name, info), part)| (name.clone(), part, &data[info.data_offsets.0..info.data_offsets.1]));

        let ending_in = |suffix| infos.iter().filter(move |(name, _)| name.ends_with(suffix)).map(|(_, info)| info);
        let positions = ending_in("wpe.weight").next().ok_or("the file has no wpe.weight, so it is no GPT-2")?;
        let [context_tokens, width] = positions.shape[..] else { return Err("wpe.weight is no matrix".into()) };
        let dtype: DType = positions.dtype.to_string().parse()?;
        let (cached_tensors, row_bytes) =
            (2 * ending_in("attn.c_attn.weight").count() as u64, dtype.size_bytes(&[width])?);
        if cached_tensors * row_bytes == 0 {
            return Err("the file has no layer of attention".into());
        }
        Ok(Self { data, tensors: tensors.collect(), cached_tensors, row_bytes, context_tokens: context_tokens as u64 })
    }

    pub fn token_bytes(&self) -> u64 {
        self.cached_tensors * self.row_bytes
    }

    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    pub fn verify(&self) -> Result<()> {
        for (name, tensor, expected) in &self.tensors {
            if tensor.to_vec()? != *expected {
                return Err(format!("the tensor {name:?} has changed").into());
            }
        }
        Ok(())
    }
}
