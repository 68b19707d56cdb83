//! The one writer of users' files. It serves [`Destination`](super::Destination) and the command, and may change.

use std::fs::{self, File, FileType};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use warploom_core::{Result, error};

use super::{io_error, prefix_path};

/// Linux's own limit on a chain of symbolic links.
const MOST_LINKS: usize = 40;

/// Accepts the file at this path, which is not empty, only if it is recognised as an earlier output of the same
/// kind. Its error says what the file is instead.
pub type Recogniser = fn(&Path, &File) -> Result<()>;

/// A file that is yet to be written, whole or not at all, and never over anything but an earlier output.
#[derive(Debug)]
pub struct Output {
    /// As the user gave it, for messages.
    name: PathBuf,
    /// Where `name` leads, after any links.
    path: PathBuf,
    recognise: Recogniser,
}

impl Output {
    /// Refuses a path that cannot be written, or whose file `recognise` does not accept. Nothing is changed yet.
    pub fn new(name: &Path, recognise: Recogniser) -> Result<Self> {
        let path = follow_links(name).map_err(|error| prefix_path(name, &io_error(error)))?;
        let output = Self { name: name.to_owned(), path, recognise };
        output.write_with(|path, _| AtomicWriteFile::open(path).map(drop), || Ok(()))?;
        Ok(output)
    }

    /// One path for each file, whether or not it exists yet.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes `parts` the file's contents, all at once.
    pub fn replace(&self, parts: &[&[u8]]) -> Result<()> {
        let fill = |mut file: &File| parts.iter().try_for_each(|part| file.write_all(part));
        let replace = |path: &Path, _| {
            let file = AtomicWriteFile::open(path)?;
            fill(&file).and_then(|()| file.commit())
        };
        self.write_with(replace, || fill(&File::create(&self.path)?))
    }

    /// Opens the file to add lines to it, and makes it if there is none.
    pub fn lines(self) -> Result<Lines> {
        let open = || File::options().append(true).create(true).open(&self.path);
        let after_whole_line = |_: &Path, earlier: Option<File>| {
            let (mut file, mut last) = (open()?, *b"\n");
            if let Some(mut earlier) = earlier {
                earlier.seek(SeekFrom::End(-1))?;
                earlier.read_exact(&mut last)?;
            }
            if last == *b"\n" { Ok(file) } else { file.write_all(b"\n").map(|()| file) }
        };
        Ok(Lines { file: self.write_with(after_whole_line, open)?, name: self.name })
    }

    /// Calls `to_stream` for a pipe or a terminal. Otherwise it calls `to_file`, with the earlier output if there is
    /// one. That is judged anew each time, since a file may have appeared during the work.
    fn write_with<T>(
        &self,
        to_file: impl FnOnce(&Path, Option<File>) -> io::Result<T>,
        to_stream: impl FnOnce() -> io::Result<T>,
    ) -> Result<T> {
        let refusal = |why: &str| Err(io::Error::other(why));
        let written = match fs::metadata(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => to_file(&self.path, None),
            Err(error) => Err(error),
            Ok(earlier) if is_stream(earlier.file_type()) => to_stream(),
            Ok(earlier) if earlier.is_dir() => refusal("it is a folder"),
            Ok(earlier) if !earlier.is_file() => refusal("it is not a file, a pipe or a terminal"),
            Ok(earlier) if earlier.permissions().readonly() => refusal("it is read-only"),
            Ok(earlier) if earlier.len() == 0 => to_file(&self.path, None),
            Ok(_) => to_file(&self.path, Some(self.earlier_output()?)),
        };
        written.map_err(|error| prefix_path(&self.name, &io_error(error)))
    }

    fn earlier_output(&self) -> Result<File> {
        let file = File::open(&self.path).map_err(io_error);
        file.and_then(|file| (self.recognise)(&self.path, &file).map(|()| file)).map_err(|why| {
            prefix_path(
                &self.name,
                &error!(Invalid, "{why}, so it is left alone; remove it, or write to another file"),
            )
        })
    }
}

/// A file that grows by whole lines.
#[derive(Debug)]
pub struct Lines {
    name: PathBuf,
    file: File,
}

impl Lines {
    /// Adds `line` and a line break. After a failure the file is as it was.
    pub fn append(&mut self, line: &str) -> Result<()> {
        let length = self.file.metadata().map(|metadata| metadata.len());
        self.file.write_all(format!("{line}\n").as_bytes()).map_err(|error| {
            _ = length.and_then(|length| self.file.set_len(length));
            prefix_path(&self.name, &io_error(error))
        })
    }
}

/// The absolute path at the end of a chain of links. Unlike [`fs::canonicalize`], it needs no file there.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    match fs::metadata(path) {
        // `/dev/stdout` leads to a name such as `pipe:[7]`, which cannot be opened.
        Ok(existing) if is_stream(existing.file_type()) => return Ok(path.to_owned()),
        Ok(_) => return fs::canonicalize(path),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) => {}
    }
    let next = |link: &PathBuf| Some(link.with_file_name("").join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(Some(Path::new(".").join(path)), next);
    let end = chain.take(MOST_LINKS + 1).last().unwrap_or_default();
    let name =
        end.file_name().filter(|name| end.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes()));
    let name = name.ok_or_else(|| io::Error::other("it names a folder"))?;
    Ok(fs::canonicalize(end.with_file_name(""))?.join(name))
}

/// Whether writing to it overwrites nothing. A disk's block device is no stream.
fn is_stream(kind: FileType) -> bool {
    #[cfg(unix)]
    if std::os::unix::fs::FileTypeExt::is_block_device(&kind) {
        return false;
    }
    !kind.is_file() && !kind.is_dir()
}
