//! Shows the trade of memory against time, as plans at several sizes of `--device-memory`.

use anyhow::Result;
use baton_runtime::Recompute;
use bytesize::ByteSize;

use crate::run_folder::report_files::CurvePoint;
use crate::setup::Setup;
use crate::text::{self, percent, size_argument, table};

/// Each point is a search. Up to each of these many forward passes, the curve has this many steps.
const STEPS: [(usize, u32); 2] = [(2_000, 8), (20_000, 2)];
/// More memory has to save this share of the time to be worth a point.
const LEAST_GAIN: f64 = 0.005;

/// Returns points from the least memory to the least time, for the setup's placement without its
/// proportions. There are none for a plan that takes long to make.
pub fn points(setup: &Setup) -> Result<Vec<CurvePoint>> {
    let layers =
        setup.split.placement.groups(&setup.model).iter().map(|(_, it)| it.len()).sum::<usize>();
    let micro_batches = setup.workloads.iter().map(|work| work.micro_batches).sum::<usize>();
    let passes = layers * (micro_batches + 2 * (setup.split.replicas - 1));
    let Some((_, steps)) = STEPS.into_iter().find(|&(most, _)| passes <= most) else {
        return Ok(Vec::new());
    };

    let mut setup = setup.with_placement(setup.split.placement.clone());
    setup.memory.proportions.clear();
    let (needs, allowances) =
        (setup.needs()?, setup.memory.allowances(&setup.model, &setup.split)?);
    let ends = needs
        .iter()
        .zip(allowances)
        .map(|(need, it)| [need.least, need.most].map(|bytes| it.resident + bytes));
    let [least, most] = ends.fold([1, 1], |[a, b], [least, most]| [a.max(least), b.max(most)]);
    let mut points: Vec<CurvePoint> = Vec::new();
    for step in 0..=steps {
        // Time falls fastest near the least memory, so the points are closer there.
        let way = (f64::from(step) / f64::from(steps)).powi(2);
        let (device_memory, _) =
            size_argument(least + (way * most.saturating_sub(least) as f64).ceil() as u64);
        setup.memory.device_memory = Some(device_memory);
        let Some(plans) = setup.fitting_plans()? else { continue };
        let update_seconds = plans[0].seconds();
        if points
            .last()
            .is_none_or(|last| update_seconds < (1.0 - LEAST_GAIN) * last.update_seconds)
        {
            let totals = Vec::from_iter(setup.totals(&plans)?.iter().map(|it| it.total_bytes));
            points.push(CurvePoint {
                device_memory,
                fullest_bytes: totals.iter().copied().max().unwrap_or(0),
                total_bytes: totals.iter().sum(),
                update_seconds,
                recomputed_share: plans[0].recomputed_share(),
            });
        }
    }
    Ok(points)
}

pub fn text(setup: &Setup, points: &[CurvePoint]) -> String {
    let heads = ["--device-memory", "fullest device", "all devices", "update", "recomputed"];
    let mut rows = vec![heads.map(String::from).to_vec()];
    rows.extend(points.iter().map(|point| {
        let [fullest, all] =
            [point.fullest_bytes, point.total_bytes].map(|bytes| ByteSize(bytes).to_string());
        let (_, size) = size_argument(point.device_memory);
        vec![
            size,
            fullest,
            all,
            text::seconds(point.update_seconds),
            percent(point.recomputed_share),
        ]
    }));
    let mut title = "Memory against time, for this placement".to_owned();
    if !setup.memory.proportions.is_empty() {
        title += &format!(" with --set {}=null", setup.memory.proportions_key);
    }
    if setup.split.recompute != Recompute::Auto {
        title += " and its `recompute`";
    }
    format!("{title}:\n{}", table(&rows, heads.len()))
}
