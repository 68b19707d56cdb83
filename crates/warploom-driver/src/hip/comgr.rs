//! ROCm's code object manager, which turns LLVM IR text into what HIP loads. It needs no device.

use std::ffi::{CStr, CString, c_char, c_uint};
use std::sync::LazyLock;

use warploom_core::{Error, Result, ensure, error};

use super::rocm;
use crate::library::functions;

/// A piece of data, a set of them, or an action's settings. C wraps each in a struct, which is passed alike.
type Handle = u64;
type Status = c_uint;

// Kinds of data.
const LOG: c_uint = 5;
const BITCODE: c_uint = 6;
const EXECUTABLE: c_uint = 8;

functions! {
    /// The library's functions.
    struct Functions, after "amd_comgr_";

    fn get_version(major: *mut usize, minor: *mut usize);

    fn create_data(kind: c_uint, data: *mut Handle) -> Status;
    fn release_data(data: Handle) -> Status;
    fn set_data(data: Handle, size: usize, bytes: *const u8) -> Status;
    fn set_data_name(data: Handle, name: *const c_char) -> Status;
    fn get_data(data: Handle, size: *mut usize, bytes: *mut u8) -> Status;

    fn create_data_set(set: *mut Handle) -> Status;
    fn destroy_data_set(set: Handle) -> Status;
    fn data_set_add(set: Handle, data: Handle) -> Status;
    fn action_data_get_data(set: Handle, kind: c_uint, index: usize, data: *mut Handle) -> Status;

    fn create_action_info(settings: *mut Handle) -> Status;
    fn destroy_action_info(settings: Handle) -> Status;
    fn action_info_set_isa_name(settings: Handle, name: *const c_char) -> Status;
    fn action_info_set_option_list(settings: Handle, options: *const *const c_char, count: usize) -> Status;
    fn action_info_set_logging(settings: Handle, is_logged: bool) -> Status;
    fn do_action(action: c_uint, settings: Handle, input: Handle, output: Handle) -> Status;
}

pub(super) struct Comgr {
    api: Functions,
    version: String,
    /// The numbers of the actions that generate code and link it, which version 3 changed.
    actions: [c_uint; 2],
}

impl Comgr {
    /// The library, or why there is none.
    pub(super) fn get() -> Result<&'static Self> {
        static COMGR: LazyLock<Result<Comgr>> = LazyLock::new(Comgr::load);
        COMGR.as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let names = if cfg!(windows) {
            ["amd_comgr_3.dll", "amd_comgr_2.dll", "amd_comgr.dll"]
        } else {
            ["libamd_comgr.so.3", "libamd_comgr.so.2", "libamd_comgr.so"]
        };
        // SAFETY: the table follows the library's header.
        let api = unsafe { Functions::load(&names, &rocm::folders()) }.map_err(rocm::unusable)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to locals.
        unsafe { (api.get_version)(&mut major, &mut minor) };
        let version = format!("comgr {major}.{minor}");
        let actions = match major {
            2 => [6, 9],
            3 => [4, 7],
            _ => return Err(error!(Device, "ROCm has {version}; Warploom knows versions 2 and 3")),
        };
        Ok(Self { api, version, actions })
    }

    /// Refuses an architecture that this version cannot compile for.
    pub(super) fn require(&self, architecture: &str) -> Result<()> {
        self.settings(architecture, &[]).map(drop)
    }

    /// The code object of some LLVM IR text.
    pub(super) fn compile(&self, text: &[u8], architecture: &str) -> Result<Vec<u8>> {
        let (api, [generate, link]) = (&self.api, self.actions);
        let source = self.data_set()?;
        // SAFETY: the handles are live, and the library copies the text and the name.
        unsafe {
            let data = Owned::new(api.release_data, |handle| (api.create_data)(BITCODE, handle))?;
            check((api.set_data)(data.handle, text.len(), text.as_ptr()))?;
            check((api.set_data_name)(data.handle, c"kernel.ll".as_ptr()))?;
            check((api.data_set_add)(source.handle, data.handle))?;
        }
        let object = self.act(generate, &self.settings(architecture, &[c"-O3"])?, &source)?;
        let executable = self.act(link, &self.settings(architecture, &[])?, &object)?;
        self.read(&executable, EXECUTABLE)
    }

    fn data_set(&self) -> Result<Owned> {
        // SAFETY: the two functions are a pair.
        unsafe { Owned::new(self.api.destroy_data_set, |handle| (self.api.create_data_set)(handle)) }
    }

    fn settings(&self, architecture: &str, options: &[&CStr]) -> Result<Owned> {
        let api = &self.api;
        let isa = CString::new(format!("amdgcn-amd-amdhsa--{architecture}")).unwrap_or_default();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the handle is live, and the library copies the strings.
        unsafe {
            let settings = Owned::new(api.destroy_action_info, |handle| (api.create_action_info)(handle))?;
            ensure!(
                (api.action_info_set_isa_name)(settings.handle, isa.as_ptr()) == 0,
                Device,
                "{} cannot compile for {architecture}. Install a ROCm that supports this GPU.",
                self.version
            );
            check((api.action_info_set_option_list)(settings.handle, options.as_ptr(), options.len()))?;
            check((api.action_info_set_logging)(settings.handle, true))?;
            Ok(settings)
        }
    }

    fn act(&self, action: c_uint, settings: &Owned, input: &Owned) -> Result<Owned> {
        let output = self.data_set()?;
        // SAFETY: the handles are live.
        if unsafe { (self.api.do_action)(action, settings.handle, input.handle, output.handle) } != 0 {
            let log = self.read(&output, LOG).unwrap_or_default();
            let log = String::from_utf8_lossy(&log);
            let cause = log.lines().find(|line| line.contains("error")).unwrap_or(log.trim());
            return Err(error!(Internal, "{} refused a kernel: {cause}", self.version));
        }
        Ok(output)
    }

    /// The bytes of a set's first piece of that kind.
    fn read(&self, set: &Owned, kind: c_uint) -> Result<Vec<u8>> {
        let api = &self.api;
        // SAFETY: the handles are live. The first `get_data` gives the size that the second fills.
        unsafe {
            let data = Owned::new(api.release_data, |handle| {
                (api.action_data_get_data)(set.handle, kind, 0, handle)
            })?;
            let mut size = 0;
            check((api.get_data)(data.handle, &mut size, std::ptr::null_mut()))?;
            let mut bytes = vec![0; size];
            check((api.get_data)(data.handle, &mut size, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}

fn check(status: Status) -> Result<()> {
    ensure!(status == 0, Device, "a call to comgr failed with status {status}");
    Ok(())
}

/// A handle that is released when dropped.
struct Owned {
    handle: Handle,
    release: unsafe extern "system" fn(Handle) -> Status,
}

impl Owned {
    /// # Safety
    ///
    /// `release` takes the kind of handle that `create` makes.
    unsafe fn new(
        release: unsafe extern "system" fn(Handle) -> Status,
        create: impl FnOnce(&mut Handle) -> Status,
    ) -> Result<Self> {
        let mut handle = 0;
        check(create(&mut handle))?;
        Ok(Self { handle, release })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this value is the handle's only owner.
        unsafe { (self.release)(self.handle) };
    }
}
