//! Finds frames by their time, and reads only the packets around them. Segments are read so, and
//! long videos whose header does not list their packets.
//!
//! Frames are counted at the video's stated rate: frame `i` is the picture that is on show `i`
//! periods after the first. At a constant rate that is the `i`-th picture of a full decode.

use ffmpeg_next::Packet;

use super::clip::Clip;
use super::container::VideoFile;
use super::decode::{self, REORDER_PACKETS};
use super::index::Index;
use super::{Fault, Keep, Result, ffi, keyframes};
use crate::Segment;

/// Tables round their times, so a segment may overrun its video by this many seconds.
const OVERRUN: f64 = 1.0;
/// A time that falls short of a frame's by this share of a period still means that frame.
const ROUNDING: f64 = 0.02;
/// Reading goes on to a frame that is up to this many seconds ahead, and seeks to a later one.
const NEAR: f64 = 10.0;
/// Where damage has left no picture, the first that is found this many seconds away stands in.
const DETOURS: [f64; 6] = [-4.0, 4.0, -16.0, 16.0, -64.0, 64.0];
/// A stretch takes no further frame once its packets have this many bytes.
const MOST_STRETCH_BYTES: usize = 64 << 20;

/// All times here are in the stream's ticks.
pub(super) struct Timeline<'a> {
    file: VideoFile<'a>,
    /// The first picture is shown at this time.
    origin: f64,
    /// The first keyframe is decoded this long before that.
    delay: f64,
    /// This many packets precede that keyframe, as in a recording that begins between two.
    lost_packets: usize,
    /// No seek goes beyond this time, which is near the end if that is known.
    far_point: f64,
    period: f64,
    second: f64,
}

/// Holds the packets from a keyframe on.
struct Stretch {
    packets: Vec<Packet>,
    /// Each packet has its time here. It is that of decoding in containers that state no other.
    times: Vec<f64>,
    bytes: usize,
    is_at_end: bool,
}

impl<'a> Timeline<'a> {
    /// Takes a file that has just been opened.
    pub fn of(mut file: VideoFile<'a>) -> Result<Self> {
        let second = file.ticks_per_second();
        let (lost_packets, opening) = opening(&mut file)?;
        let shown = || opening.iter().filter(|packet| !ffi::is_cut_by_edit_list(packet));
        let mut origin = shown().filter_map(stated_time).reduce(f64::min).unwrap_or(0.0);
        if opening.first().and_then(Packet::pts).is_some_and(|key| origin < key as f64) {
            // Only the decoder knows whether pictures that are shown before the keyframe need lost ones.
            let times = decode::frame_times(&Clip::of(&file, opening.clone()));
            origin = times.ok().and_then(|times| times[0]).map_or(origin, |first| first as f64);
        }
        let delay = shown().next().and_then(Packet::dts).map_or(0.0, |first| origin - first as f64);
        let stated_end = file.seconds().map(|seconds| origin + seconds * second);
        let last_keyframe = keyframes::recall(&mut file).map(|time| time as f64);
        let far_point = stated_end.or(last_keyframe).unwrap_or(f64::INFINITY);
        let period = second / file.frame_rate();
        Ok(Self { origin, delay, lost_packets, far_point, period, second, file })
    }

    /// Returns the frames that `choose` picks among those of the segment, or of the whole video.
    pub fn frames<T: Clone>(
        mut self,
        segment: Option<Segment>,
        choose: &dyn Fn(usize) -> Vec<usize>,
        keep: Keep<T>,
    ) -> Result<Vec<T>> {
        let (first, count) =
            self.span(segment.unwrap_or(Segment { start: <_>::default(), end: None }))?;
        let chosen = choose(count);
        let mut rising = chosen.clone();
        rising.sort_unstable();
        rising.dedup();
        // Half a period on, a picture is found however its time was rounded.
        let moment = |&frame: &usize| self.origin + (first + frame as f64 + 0.5) * self.period;
        let moments = Vec::from_iter(rising.iter().map(moment));
        let mut images = Vec::new();
        while let rest @ [moment, ..] = &moments[images.len()..] {
            let mut stretch = self.stretch_at(*moment)?;
            let mut taken = 1;
            while let Some(&next) = rest.get(taken)
                && next - rest[taken - 1] < NEAR * self.second
                && stretch.bytes < MOST_STRETCH_BYTES
            {
                self.read_past(next, &mut stretch, false)?;
                taken += 1;
            }
            let mut decoded = self.decode(stretch, &rest[..taken], keep);
            for seconds in DETOURS {
                let Err(Fault::NoFrames) = decoded else { break };
                let stretch = self.stretch_at((moment + seconds * self.second).max(self.origin))?;
                decoded = self.decode(stretch, &rest[..taken], keep);
            }
            images.extend(decoded?);
        }
        keyframes::remember(&mut self.file);
        if chosen == rising {
            return Ok(images);
        }
        Ok(chosen
            .iter()
            .map(|frame| images[rising.partition_point(|it| it < frame)].clone())
            .collect())
    }

    /// Returns the time from the first frame to the end of the last.
    pub fn seconds(mut self) -> Result<f64> {
        let (_, frames) = self.span(Segment { start: <_>::default(), end: None })?;
        Ok(frames as f64 * self.period / self.second)
    }

    /// Returns the number of a segment's first frame, and how many it has, which is at least 1.
    fn span(&mut self, segment: Segment) -> Result<(f64, usize)> {
        let rate = self.second / self.period;
        let end = segment.end.map(|end| end.as_secs_f64());
        let stretch = self.stretch_at(self.origin + end.unwrap_or(f64::INFINITY) * self.second)?;
        let mut last = stretch.times.iter().copied().fold(self.origin, f64::max);
        if stretch.packets.iter().any(|packet| packet.pts().is_none()) {
            let decoded = stretch.packets.iter().filter_map(Packet::dts).max();
            last = decoded.map_or(last, |time| time as f64 + self.delay);
        }
        let frames = match stretch.is_at_end {
            true => ((last - self.origin) / self.period).round() + 1.0,
            false => f64::INFINITY,
        };
        span_among(frames, rate, segment)
    }

    /// Reads from the last keyframe up to `moment` until past it. Some containers seek to any packet,
    /// or too far, so this goes back further each time, and at last starts afresh.
    fn stretch_at(&mut self, moment: f64) -> Result<Stretch> {
        let target = moment.min(self.far_point);
        let steps = std::iter::successors(Some(self.second), |back| Some(4.0 * back));
        for time in [0.0].into_iter().chain(steps).map(|back| target - back) {
            if !(time.is_finite() && time > self.origin && self.file.seek_to(time as i64)) {
                break;
            }
            let Some(first) = self.file.first_sure_packet()? else { continue };
            let Some(time) = stated_time(&first) else { break };
            let stretch = self.stretch_from(first, time, moment)?;
            if self.is_start_for(moment, &stretch.packets[0], stretch.times[0]) {
                return Ok(stretch);
            }
        }
        keyframes::remember(&mut self.file);
        self.file = self.file.reopened()?;
        keyframes::recall(&mut self.file);
        for _ in 0..self.lost_packets {
            self.file.next_packet()?;
        }
        let first = self.file.next_packet()?.ok_or(Fault::NoFrames)?;
        let time = stated_time(&first).unwrap_or(self.origin);
        self.stretch_from(first, time, moment)
    }

    fn stretch_from(&mut self, first: Packet, time: f64, moment: f64) -> Result<Stretch> {
        let bytes = first.size();
        let mut stretch =
            Stretch { packets: vec![first], times: vec![time], bytes, is_at_end: false };
        self.read_past(moment, &mut stretch, true).map(|()| stretch)
    }

    /// Reads until no later packet can be shown by `moment`. With `restarts`, it drops what precedes
    /// each keyframe up to then.
    fn read_past(&mut self, moment: f64, stretch: &mut Stretch, restarts: bool) -> Result<()> {
        let mut later = stretch.times.iter().rev().take_while(|&&time| time > moment).count();
        while later < REORDER_PACKETS && !stretch.is_at_end {
            let Some(packet) = self.file.next_packet()? else {
                stretch.is_at_end = true;
                break;
            };
            let follows = || stretch.times[stretch.times.len() - 1] + self.period;
            let time = stated_time(&packet).unwrap_or_else(follows);
            if restarts && self.is_start_for(moment, &packet, time) {
                (stretch.packets, stretch.times, stretch.bytes) = Default::default();
            }
            later = if time > moment { later + 1 } else { 0 };
            stretch.bytes += packet.size();
            stretch.packets.push(packet);
            stretch.times.push(time);
        }
        Ok(())
    }

    /// Tells whether a packet of that `time` is a keyframe that is shown by `moment`.
    fn is_start_for(&self, moment: f64, packet: &Packet, time: f64) -> bool {
        let doubt = if packet.pts().is_some() { 0 } else { REORDER_PACKETS / 2 };
        packet.is_key() && time + doubt as f64 * self.period <= moment
    }

    fn decode<T: Clone>(&self, stretch: Stretch, moments: &[f64], keep: Keep<T>) -> Result<Vec<T>> {
        let mut start = stretch.times[0];
        if let [first, rest @ ..] = &stretch.packets[..]
            && first.pts().is_none()
            && start > self.origin
        {
            // The pictures that follow a keyframe and are shown at once come before it, and are lost.
            let leading = rest.iter().take_while(|it| it.pts().is_some() && it.pts() == it.dts());
            start += self.delay + leading.count() as f64 * self.period;
        }
        let has_times = stretch.packets.iter().all(|packet| packet.pts().is_some());
        let clip = Clip::of(&self.file, stretch.packets);
        if let Some(index) = Index::of_excerpt(&clip) {
            let frames = Vec::from_iter(moments.iter().map(|&moment| index.on_show_at(moment)));
            if frames.iter().all(|&frame| index.reaches(frame))
                && let Some(images) = decode::from_keyframes(&clip, &index, &frames, keep)?
            {
                return Ok(images);
            }
        }
        // The packets do not tell which picture is which, so the pictures' own times do. Without those
        // they are counted, which goes wrong where one is lost or a packet holds only a field.
        let times = decode::frame_times(&clip)?;
        let has_times = has_times && times[0].is_some() && times.is_sorted_by(|a, b| a < b);
        let frame = |&moment: &f64| match has_times {
            true => times[1..].iter().flatten().take_while(|&&time| time as f64 <= moment).count(),
            false => (((moment - start) / self.period) as usize).min(times.len() - 1),
        };
        decode::from_start(&clip, &Vec::from_iter(moments.iter().map(frame)), keep)
    }
}

/// Returns the number of a segment's first frame among a video's `frames`, and how many it has, which is
/// at least 1.
pub(super) fn span_among(frames: f64, rate: f64, segment: Segment) -> Result<(f64, usize)> {
    let (start, end) = (segment.start.as_secs_f64(), segment.end.map(|end| end.as_secs_f64()));
    let seconds = frames / rate;
    if start >= seconds || end.is_some_and(|end| end > seconds + OVERRUN) {
        return Err(Fault::PastTheEnd { segment, seconds });
    }
    let frame_at = |seconds: f64| (seconds * rate - ROUNDING).ceil().min(frames);
    let first = frame_at(start).min(frames - 1.0);
    Ok((first, ((end.map_or(frames, frame_at) - first) as usize).max(1)))
}

/// Returns how many packets precede a file's first keyframe, and enough from that on to hold the first
/// picture. A file without a keyframe counts from its start.
fn opening(file: &mut VideoFile) -> Result<(usize, Vec<Packet>)> {
    let (mut packets, mut shown, mut read, mut keyframe) = (Vec::new(), 0, 0, None);
    while (shown < REORDER_PACKETS || keyframe.is_none())
        && let Some(packet) = file.next_packet()?
    {
        if keyframe.is_none() && packet.is_key() {
            (packets, shown, keyframe) = (Vec::new(), 0, Some(read));
        }
        read += 1;
        if shown < REORDER_PACKETS {
            shown += usize::from(!ffi::is_cut_by_edit_list(&packet));
            packets.push(packet);
        }
    }
    Ok((keyframe.unwrap_or(0), packets))
}

fn stated_time(packet: &Packet) -> Option<f64> {
    packet.pts().or(packet.dts()).map(|ticks| ticks as f64)
}
