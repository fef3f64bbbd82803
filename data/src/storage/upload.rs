//! Writes an object. It appears whole or not at all, and a large one goes up in parts.

use std::io::{self, Write};

use object_store::{ObjectStoreExt, WriteMultipart};

use super::bucket::{PART_BYTES, PARTS_AT_ONCE, Place};

/// An upload that is dropped before it is finished is aborted.
pub(super) struct Upload {
    place: Place,
    /// This holds all that was written, while that is less than a part.
    start: Vec<u8>,
    parts: Option<WriteMultipart>,
}

impl Upload {
    pub fn to(place: Place) -> Self {
        Self { place, start: Vec::new(), parts: None }
    }

    pub fn finish(mut self) -> io::Result<()> {
        let Place { bucket, key } = &self.place;
        match self.parts.take() {
            Some(parts) => bucket.wait(parts.finish()),
            None => bucket.wait(bucket.store.put(key, std::mem::take(&mut self.start).into())),
        }
        .map(drop)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (Place { bucket, key }, bytes) = (&self.place, &bytes[..bytes.len().min(PART_BYTES)]);
        let parts = match &mut self.parts {
            Some(parts) => parts,
            None if self.start.len() + bytes.len() <= PART_BYTES => return self.start.write(bytes),
            None => {
                let upload = bucket.repeat(|| bucket.store.put_multipart(key))?;
                let parts =
                    self.parts.insert(WriteMultipart::new_with_chunk_size(upload, PART_BYTES));
                bucket.within_runtime(|| parts.put(std::mem::take(&mut self.start).into()));
                parts
            }
        };
        bucket.wait(parts.wait_for_capacity(PARTS_AT_ONCE))?;
        bucket.within_runtime(|| parts.write(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // A server that is out of reach would only be waited for again.
        if let Some(parts) = self.parts.take().filter(|_| !super::has_given_up()) {
            // The error that ended the upload is the one to report.
            let _ = self.place.bucket.wait(parts.abort());
        }
    }
}
