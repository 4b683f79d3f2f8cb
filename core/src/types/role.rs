//! Telling the user's own code from libraries'.

/// Whose code a frame is. A buffer is put down to the innermost frame of the greatest role in its stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[doc(hidden)]
pub enum Role {
    /// A frame with no source line, such as a module's name or the autograd engine.
    Marker,
    /// An operator, such as `aten::mm`.
    Operator,
    /// PyTorch, NumPy, highwater, the language's own library, or generated code.
    Runtime,
    /// Any other installed package.
    Library,
    User,
}

const PACKAGE_FOLDERS: [&str; 4] = ["site-packages/", "dist-packages/", "/.cargo/registry/src/", "/.cargo/git/"];
const RUNTIME_PACKAGES: &str = "torch torch_npu numpy highwater";

/// The profiler strips `sys.path` from file names, which leaves only a package's name to know it by.
const STRIPPED_STANDARD: &str = "multiprocessing concurrent asyncio importlib unittest collections logging \
    threading.py runpy.py contextlib.py functools.py typing.py copy.py queue.py";
const STRIPPED_LIBRARIES: &str = "transformers diffusers accelerate peft trl timm torchvision torchaudio torchao \
    torchtune torchrec torch_geometric torchmetrics lightning pytorch_lightning lightning_fabric lightning_utilities \
    deepspeed megatron apex fairscale vllm sglang xformers flash_attn transformer_engine bitsandbytes triton einops \
    sentence_transformers safetensors huggingface_hub pandas scipy sklearn PIL tqdm ray hydra click fire absl wandb \
    IPython ipykernel tornado traitlets _pytest pluggy";

/// The compiler names a file `c`, and then a hash of this many digits in base 32, wherever its cache lies.
const COMPILED_DIGITS: usize = 51;

impl Role {
    /// That of a line in this source file.
    pub fn of(file: &str) -> Self {
        let path = file.replace('\\', "/");
        let package = |path: &str, names: &str| names.split(' ').any(|name| path.split('/').next() == Some(name));
        let has = |parts: &[&str]| parts.iter().any(|part| path.contains(part));
        if let Some(inner) = Self::within_packages(file) {
            return if package(&inner.replace('\\', "/"), RUNTIME_PACKAGES) { Self::Runtime } else { Self::Library };
        }
        // That is `python -c`, or what `exec` runs for some other code.
        if path == "<string>" {
            return Self::Library;
        }
        let is_typed_in =
            ["<stdin", "<ipython-input", "<python-input", "<command-", "<cell"].iter().any(|it| path.starts_with(it));
        let hash = path.rsplit('/').next().and_then(|name| name.strip_prefix('c')?.strip_suffix(".py"));
        let is_generated = path.starts_with('<') && !is_typed_in
            || has(&["/torchinductor_", "/torch_compile_cache/"])
            || hash.is_some_and(|it| it.len() == COMPILED_DIGITS && it.bytes().all(|it| it.is_ascii_alphanumeric()));
        let is_standard = has(&["/lib/python3", "/lib/python2", "/lib64/python3", "/Lib/", "/rustc/"]);
        // PyTorch, built from source.
        let is_torch = has(&["/torch/nn/", "/torch/autograd/", "/torch/optim/", "/torch/utils/", "/torch/_"])
            || has(&["/torch/cuda/", "/torch/distributed/", "/torch/amp/", "/torch/fx/", "/torch/functional.py"]);
        // A crate's own folder may have any name.
        let is_stripped = |names: &str| !path.ends_with(".rs") && package(&path, names);
        if is_generated || is_standard || is_torch || is_stripped(RUNTIME_PACKAGES) || is_stripped(STRIPPED_STANDARD) {
            Self::Runtime
        } else if is_stripped(STRIPPED_LIBRARIES) || has(&["/huggingface/modules/", "/torch/hub/"]) {
            Self::Library
        } else {
            Self::User
        }
    }

    /// The path from its package on, if the file is an installed one.
    pub fn within_packages(file: &str) -> Option<&str> {
        let path = file.replace('\\', "/");
        let inner = PACKAGE_FOLDERS.iter().find_map(|folder| Some(path.rsplit_once(folder)?.1))?;
        Some(&file[file.len() - inner.len()..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_users_files_are_the_users() {
        let user =
            ["train.py", "/srv/torchy/lib/model.py", r"D:\dev\a.py", "/tmp/ipykernel_9/31.py", "<stdin>", "ray/a.rs"];
        let library =
            [r"D:\v\Lib\site-packages\peft\a.py", "transformers/a.py", "pandas/a.py", "/u/.cargo/registry/src/x/a.rs"];
        let runtime = [
            "/usr/lib/python3/dist-packages/torch/a.py",
            "/env/lib/python3.11/threading.py",
            r"C:\Python312\Lib\runpy.py",
            "<frozen runpy>",
            "/tmp/torchinductor_me/ab/cab.py",
            "/scratch/cache/xk/cxkvuo2ioqbwzjh6gvtmwuxkhp2fsxe4ul3dmz5lk6f7nfyqa4rb.py",
            "/src/pytorch/torch/nn/functional.py",
            "torch/nn/modules/linear.py",
        ];
        for (files, role) in [(&user[..], Role::User), (&library, Role::Library), (&runtime, Role::Runtime)] {
            files.iter().for_each(|file| assert_eq!(Role::of(file), role, "{file}"));
        }
    }
}
