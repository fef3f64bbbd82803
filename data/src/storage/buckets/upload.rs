//! Writes an object. It appears whole or not at all, and a large one goes up in parts.
//!
//! The library's own writer cannot send a part again once it has given it up, and so could not wait
//! for longer than a signature lasts.

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;

use object_store::multipart::PartId;
use object_store::{MultipartId, ObjectStoreExt, PutPayload};
use tokio::task::JoinSet;

use super::bucket::{PARTS_AT_ONCE, Place};
use crate::storage::PART_BYTES;

impl Place {
    pub fn write_with(self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        if self.key.as_ref().is_empty() {
            return Err(io::Error::other("it is a bucket, not a file"));
        }
        let mut upload = Upload {
            place: self,
            unsent: Vec::new(),
            id: None,
            parts: Vec::new(),
            sending: JoinSet::new(),
        };
        fill(&mut upload)?;
        upload.finish()
    }
}

/// An upload that is dropped before it is finished is aborted.
struct Upload {
    place: Place,
    /// This holds up to one part.
    unsent: Vec<u8>,
    /// An upload in parts has this from its first part until it is finished.
    id: Option<MultipartId>,
    /// A part is `None` until it has arrived.
    parts: Vec<Option<PartId>>,
    sending: JoinSet<object_store::Result<(usize, PartId)>>,
}

impl Upload {
    fn finish(mut self) -> io::Result<()> {
        let (bucket, key) = (Arc::clone(&self.place.bucket), self.place.key.clone());
        let Some(id) = self.id.clone() else {
            let whole = PutPayload::from(mem::take(&mut self.unsent));
            return bucket.repeat(|| bucket.store.put(&key, whole.clone())).map(drop);
        };
        self.send_part()?;
        self.wait_until_sending(0)?;
        let parts: Option<Vec<_>> = self.parts.drain(..).collect();
        let parts = parts.ok_or_else(|| io::Error::other("a part of the upload was lost"))?;
        bucket.repeat(|| bucket.store.complete_multipart(&key, &id, parts.clone()))?;
        self.id = None;
        Ok(())
    }

    fn send_part(&mut self) -> io::Result<()> {
        let (bucket, key) = (Arc::clone(&self.place.bucket), self.place.key.clone());
        let id = match &self.id {
            Some(id) => id.clone(),
            None => self.id.insert(bucket.repeat(|| bucket.store.create_multipart(&key))?).clone(),
        };
        self.wait_until_sending(PARTS_AT_ONCE - 1)?;
        let (index, part) = (self.parts.len(), PutPayload::from(mem::take(&mut self.unsent)));
        self.parts.push(None);
        let send = async move {
            let put = || bucket.store.put_part(&key, &id, index, part.clone());
            Ok((index, bucket.retried(put).await?))
        };
        self.sending.spawn_on(send, self.place.bucket.runtime.handle());
        Ok(())
    }

    fn wait_until_sending(&mut self, most: usize) -> io::Result<()> {
        self.place.bucket.wait(async {
            while self.sending.len() > most
                && let Some(sent) = self.sending.join_next().await
            {
                let (index, part) = sent??;
                self.parts[index] = Some(part);
            }
            Ok(())
        })
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsent.len() == PART_BYTES && !bytes.is_empty() {
            self.send_part()?;
            self.unsent.reserve_exact(PART_BYTES);
        }
        self.unsent.write(&bytes[..bytes.len().min(PART_BYTES - self.unsent.len())])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let Place { bucket, key } = &self.place;
        // A server that is out of reach would only be waited for again.
        if let Some(id) = self.id.take().filter(|_| !super::has_given_up()) {
            // The error that ended the upload is the one to report.
            let _ = bucket.wait(async {
                self.sending.shutdown().await;
                bucket.store.abort_multipart(key, &id).await
            });
        }
    }
}
