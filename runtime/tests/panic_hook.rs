//! `Options::panic_hook`. The hook is the whole process's, so this is a program with one test.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use baton_runtime::*;
use tch::{Device, Tensor};

/// This counts the panics that reached the program's own hook.
static SEEN: AtomicUsize = AtomicUsize::new(0);

struct Panicking;

impl Layer for Panicking {
    fn forward(&self, _: &mut Context, _: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        panic!("no luck")
    }
}

/// Returns the errors of a pipeline and of a profiler whose one layer panics.
fn errors(panic_hook: bool) -> [String; 2] {
    let (mut model, mut options) = (Model::default(), Options::default());
    options.panic_hook &= panic_hook;
    let layer = model.layer("only", |_| Panicking);
    model.graph(Graph::new("run", &[]).then(layer, &[], &["y"]).outputs(&["y"])).unwrap();
    let split = Split::new(Placement::balanced(&model, 1).unwrap(), vec![Device::Cpu]);
    let (model, batches) = (Arc::new(model), [Batch::new(1), Batch::new(1)]);
    let ran = Pipeline::new(model.clone(), split, &options).unwrap().forward("run", &batches);
    let measured = Profiler::new(Device::Cpu, options).measure(&model, "run", batches, 1);
    [ran.unwrap_err().to_string(), measured.unwrap_err().to_string()]
}

#[test]
fn the_hook_is_installed_only_when_it_is_wanted() {
    let printing = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        SEEN.fetch_add(1, Relaxed);
        printing(info);
    }));
    errors(false).iter().for_each(|error| assert!(error.ends_with(": panic: no luck"), "{error}"));
    assert_eq!(SEEN.swap(0, Relaxed), 2);

    let located = concat!("panic at ", file!());
    errors(true).iter().for_each(|error| assert!(error.contains(located), "{error}"));
    let wants_backtraces = std::env::var("RUST_BACKTRACE").is_ok_and(|value| value == "full");
    assert_eq!(SEEN.load(Relaxed), if wants_backtraces { 2 } else { 0 });
}
