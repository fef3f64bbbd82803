//! The planner alone, on layers that cost one second for each of their three passes.

use tch::{Device, Tensor};

use super::*;
use crate::{Context, Graph, Init, Layer, LayerCost, LayerError};

/// These are the bytes of one micro-batch's activations in one layer.
const UNIT: u64 = 1000;

struct Costed(LayerCost);

impl Layer for Costed {
    fn forward(&self, _: &mut Context, _: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Err("planning runs no layer".into())
    }

    fn estimate(&self, _: usize) -> LayerCost {
        self.0
    }
}

fn even_cost() -> LayerCost {
    let (forward, input_backward, weight_backward) = (1.0, 1.0, 1.0);
    let (saved_bytes, deferred_bytes) = (UNIT, UNIT);
    LayerCost {
        forward,
        input_backward,
        weight_backward,
        saved_bytes,
        deferred_bytes,
        ..LayerCost::default()
    }
}

/// Builds towers of layers that meet in a loss that costs nothing. Each tower lists its layers'
/// devices.
fn towers(devices: &[&[usize]], cost: LayerCost, whole_batch: bool) -> (Model, Split) {
    let mut model = Model::default();
    let names = &["a", "b"][..devices.len()];
    let mut graph = Graph::new("train", names);
    for (&name, tower) in names.iter().zip(devices) {
        for index in 0..tower.len() {
            let layer = model.layer(name, |scope| {
                scope.parameter(&format!("{name}{index}"), &[1], Init::Constant(0.0));
                Costed(cost)
            });
            graph = graph.then(layer, &[name], &[name]);
        }
    }
    let loss = model.loss(|_| Costed(LayerCost::default()));
    let graph = match whole_batch {
        true => graph.whole_batch_loss(loss, names),
        false => graph.summed_loss(loss, names, &[|_| 1.0]),
    };
    model.graph(graph).unwrap();
    let each = devices.iter().map(|tower| GroupDevices::Each(tower.to_vec()));
    let placement =
        Placement::new(&model, &names.iter().copied().zip(each).collect::<Vec<_>>(), None);
    let placement = placement.unwrap();
    let devices = vec![Device::Cpu; placement.device_count()];
    (model, Split::new(placement, devices))
}

fn plan((model, split): &(Model, Split), schedule: Schedule, budget: u64) -> Result<Plan> {
    let budgets = Some(vec![budget; split.placement.device_count()]);
    Plan::new(model, &Split { schedule, budgets, ..split.clone() }, "train", 8, 1)
}

fn idle_percent(plan: &Plan) -> f64 {
    let shares = plan.idle_shares();
    100.0 * shares.iter().sum::<f64>() / shares.len() as f64
}

const CHAIN: &[usize] = &[0, 1, 2, 3];
const V: &[usize] = &[0, 1, 2, 3, 3, 2, 1, 0];
const NAMED: [Schedule; 3] =
    [Schedule::GPipe, Schedule::OneForwardOneBackward, Schedule::ZeroBubble];

#[test]
fn one_forward_one_backward_idles_as_the_formula_says_and_holds_its_depth() {
    let plan =
        plan(&towers(&[CHAIN], even_cost(), false), Schedule::OneForwardOneBackward, 4 * UNIT)
            .unwrap();
    assert_eq!(plan.seconds(), 33.0);
    assert!((idle_percent(&plan) - 27.3).abs() < 0.05);
    assert_eq!(plan.peak_bytes(), [4 * UNIT, 3 * UNIT, 2 * UNIT, UNIT]);
}

#[test]
fn gpipe_takes_as_long_and_holds_every_micro_batch() {
    let plan = plan(&towers(&[CHAIN], even_cost(), false), Schedule::GPipe, u64::MAX).unwrap();
    assert_eq!((plan.seconds(), plan.peak_bytes()), (33.0, &[8 * UNIT; 4][..]));
}

#[test]
fn the_named_schedules_follow_the_timetables_drawn_for_them() {
    let timetables = [
        ["0123......aAbBcCdD", ".0123...aAbBcCdD..", "..0123aAbBcCdD...."],
        ["012....aA3bB.cC.dD", ".01..aA2bB3cC.dD..", "..0aA1bB2cC3dD...."],
        ["012..aA3bBcCdD", ".01.a2bA3cBdCD", "..0a1b2cA3dBCD"],
    ];
    let (model, split) = towers(&[&[0, 1, 2]], even_cost(), false);
    for (schedule, timetable) in NAMED.into_iter().zip(timetables) {
        let plan = Plan::new(&model, &Split { schedule, ..split.clone() }, "train", 4, 1).unwrap();
        let letter = |action: &Action| {
            let (node, micro_batch) = action.node_and_micro_batch()?;
            let letters = match action {
                Action::Forward { .. } => b"0123",
                Action::InputBackward { .. } => b"abcd",
                _ => b"ABCD",
            };
            (!plan.layout.graph.is_loss(node)).then_some(char::from(letters[micro_batch]))
        };
        for (list, row) in plan.lists.iter().zip(timetable) {
            assert_eq!(list.iter().filter_map(letter).collect::<String>(), row.replace('.', ""));
            assert_eq!(plan.seconds(), row.len() as f64);
        }
    }
}

#[test]
fn zero_bubble_idles_a_ninth_in_the_same_memory() {
    let plan = plan(&towers(&[CHAIN], even_cost(), false), Schedule::ZeroBubble, 4 * UNIT).unwrap();
    assert!(idle_percent(&plan) <= 11.2, "{}", idle_percent(&plan));
    assert_eq!(plan.recomputed_share(), 0.0);
}

#[test]
fn a_v_placement_idles_only_while_the_pipeline_fills() {
    // A device has two layers, so four micro-batches' activations are eight units.
    let plan = plan(&towers(&[V], even_cost(), false), Schedule::ZeroBubble, 8 * UNIT).unwrap();
    assert!(idle_percent(&plan) <= 6.0, "{} in {} s", idle_percent(&plan), plan.seconds());
}

#[test]
fn zero_bubble_idles_a_fifth_under_a_whole_batch_loss() {
    let plan = plan(&towers(&[CHAIN], even_cost(), true), Schedule::ZeroBubble, u64::MAX).unwrap();
    assert!(idle_percent(&plan) <= 20.0 + 1e-9, "{}", idle_percent(&plan));
    assert_eq!(plan.recomputed_share(), 0.0);
}

#[test]
fn auto_is_never_slower_than_a_named_schedule_in_the_same_memory() {
    let cost = LayerCost { output_bytes: UNIT / 10, ..even_cost() };
    let interleaved = &[0, 1, 2, 3, 0, 1, 2, 3];
    for (devices, whole_batch) in
        [CHAIN, V, interleaved].into_iter().flat_map(|d| [(d, false), (d, true)])
    {
        for (cost, units) in
            [even_cost(), cost].into_iter().flat_map(|c| [4, 6, 8, 40].map(|u| (c, u)))
        {
            let problem = towers(&[devices], cost, whole_batch);
            let auto = plan(&problem, Schedule::Auto, units * UNIT).unwrap();
            assert!(auto.peak_bytes().iter().all(|&peak| peak <= units * UNIT));
            for named in NAMED.into_iter().flat_map(|name| plan(&problem, name, units * UNIT)) {
                assert!(auto.seconds() <= named.seconds(), "{devices:?} {whole_batch} {units}");
            }
        }
    }
}

#[test]
fn auto_recomputes_while_it_waits_for_a_gradient() {
    let (model, split) = towers(&[&[0, 0, 1, 1, 2, 2, 3, 3]], even_cost(), true);
    let problem = (model, Split { recompute: Recompute::Always, ..split });
    let seconds = |schedule| plan(&problem, schedule, u64::MAX).unwrap().seconds();
    assert!(seconds(Schedule::Auto) < seconds(Schedule::ZeroBubble));
}

#[test]
fn two_towers_run_side_by_side() {
    let seconds = |devices| {
        let problem = towers(devices, even_cost(), false);
        plan(&problem, Schedule::GPipe, u64::MAX).unwrap().seconds()
    };
    // Each tower fills and drains a pipeline of two, where the chain has one of four.
    assert_eq!((seconds(&[&[0, 1], &[2, 3]]), seconds(&[CHAIN])), (27.0, 33.0));
}

#[test]
fn a_falling_budget_goes_from_keeping_to_recomputing_to_replaying_to_refusal() {
    let (model, split) =
        towers(&[CHAIN], LayerCost { output_bytes: UNIT / 2, ..even_cost() }, true);
    // The last device also has the loss, with every micro-batch's embedding and its gradient.
    let with_budget = |units: u64| {
        let budgets = Some([units, units, units, 20].map(|units| units * UNIT).into());
        Plan::new(&model, &Split { budgets, ..split.clone() }, "train", 8, 1)
    };
    let second_passes = |units| {
        let plan = with_budget(units).unwrap();
        ["recompute", "replay"]
            .map(|verb| plan.lists.iter().flatten().filter(|a| a.verb() == verb).count())
    };

    assert_eq!(second_passes(13), [0, 0]);
    // Devices 1 and 2 each drop two activations. With seven kept, and their inputs, the eighth
    // forward pass would take them to 12.5 units while it runs.
    assert_eq!(second_passes(12), [4, 0]);
    assert!(matches!(second_passes(3), [0, replays] if replays > 0));
    let Err(Error::DoesNotFit { needed, budget, .. }) = with_budget(1) else { panic!("it fits") };
    assert!(needed > budget && budget == UNIT);
}

#[test]
fn a_schedule_that_would_hang_or_change_the_result_is_refused() {
    let problem = towers(&[&[0, 1]], even_cost(), false);
    let plan = plan(&problem, Schedule::GPipe, u64::MAX).unwrap();
    let costs = Costs {
        layout: &plan.layout,
        of_node: vec![even_cost(); 3],
        transfer_latency: 0.0,
        transfer_bytes_per_second: 1.0,
    };
    let refusal = |spoil: &dyn Fn(&mut Vec<Action>)| {
        let mut lists = plan.lists.clone();
        spoil(&mut lists[0]);
        simulate::simulate(&costs, &lists).unwrap_err().to_string()
    };
    let nth = |list: &[Action], verb, n| {
        (0..list.len()).filter(|&i| list[i].verb() == verb).nth(n).unwrap()
    };
    let delay = |list: &mut Vec<Action>, verb| {
        let (first, second) = (nth(list, verb, 0), nth(list, verb, 1));
        list[first..=second].rotate_left(1);
    };

    assert!(refusal(&|list| delay(list, "send")).contains("wait for ever"));
    assert!(refusal(&|list| delay(list, "weight backward")).contains("out of turn"));
    assert!(refusal(&|list| delay(list, "forward")).contains("before its input"));
    assert!(refusal(&|list| _ = list.remove(nth(list, "weight backward", 7))).contains("undone"));
}

/// Returns a plan of two turns for that many replicas of two layers, over links with a latency of 0.1 s.
fn replicated(replicas: usize) -> Plan {
    let (model, split) = towers(&[&[0, 0]], even_cost(), false);
    let devices = vec![Device::Cpu; replicas];
    let split = Split { replicas, devices, transfer_latency: 0.1, ..split };
    Plan::new(&model, &split, "train", 2 * replicas, 1).unwrap()
}

#[test]
fn replicas_exchange_beside_the_backward_pass_and_wait_as_long_however_many_they_are() {
    for plan in [2, 8, 512].map(replicated) {
        let verbs: Vec<_> = plan.lists[1].iter().map(|action| action.verb()).collect();
        let count = |verb| verbs.iter().filter(|it| **it == verb).count();
        assert_eq!(["reduce-scatter", "all-gather", "send", "receive"].map(count), [2, 2, 0, 0]);
        let first = verbs.iter().position(|verb| *verb == "reduce-scatter").unwrap();
        assert!(verbs[first..].contains(&"weight backward"));
        // After the passes come the last layer's reduce-scatter, the verdict and two all-gathers.
        assert_eq!(plan.seconds(), 12.4);
    }
}

#[test]
fn collectives_that_replicas_start_in_different_orders_are_refused() {
    let Plan { layout, mut lists, .. } = replicated(3);
    let last = lists[1].iter().rposition(|action| action.verb() == "all-gather").unwrap();
    lists[1].swap(last - 1, last);
    let costs = Costs {
        layout: &layout,
        of_node: vec![even_cost(); 3],
        transfer_latency: 0.0,
        transfer_bytes_per_second: 1.0,
    };
    assert!(simulate::simulate(&costs, &lists).unwrap_err().to_string().contains("wait for ever"));
}

#[test]
fn folding_and_automatic_placement_balance_the_load() {
    let (model, split) = towers(&[&[0, 0, 0, 1, 1, 2, 3]], even_cost(), false);
    let folded = Split { devices: vec![Device::Cpu; 2], ..split };
    assert_eq!(folded.folding(&model).unwrap(), [0, 1, 1, 0]);

    let balanced = Placement::balanced(&model, 2).unwrap();
    let expected =
        Placement::new(&model, &[("a", GroupDevices::Each(vec![0, 0, 0, 0, 1, 1, 1]))], None);
    assert_eq!(balanced, expected.unwrap());
}

#[test]
fn a_very_large_update_gets_a_good_plan_from_the_short_search() {
    let cost = LayerCost { output_bytes: UNIT / 100, ..even_cost() };
    let devices: Vec<_> = (0..32).map(|layer| layer / 2).collect();
    for (whole_batch, units, most_idle) in [(false, 100, 2.0), (false, 6, 10.0), (true, 100, 10.0)]
    {
        let (model, split) = towers(&[&devices], cost, whole_batch);
        let split = Split { budgets: Some(vec![units * UNIT; 16]), ..split };
        let plan = Plan::new(&model, &split, "train", 640, 1).unwrap();
        assert!(plan.peak_bytes().iter().all(|&peak| peak <= units * UNIT));
        assert!(idle_percent(&plan) < most_idle, "{whole_batch} {units}: {}", idle_percent(&plan));
    }
}

/// Each problem has devices that just hold a planted placement: a chain exactly, or any with a tenth to spare.
#[test]
fn a_placement_that_fits_is_found_and_has_a_plan_at_its_least_budgets() {
    for seed in 0..60 {
        let (mut random, mut model) =
            (crate::seed::Seed::for_parameter(seed, "problem"), Model::default());
        let mut draw = |most: u64| 1 + random.draw() % most;
        let (devices, layers, is_chain) =
            (1 + draw(3) as usize, 4 + draw(12) as usize, seed % 2 == 0);
        let mut graph = Graph::new("train", &["a"]);
        for index in 0..layers {
            let (elements, forward) = (100 * draw(30) as i64, draw(9) as f64);
            let cost = LayerCost {
                forward,
                saved_bytes: UNIT * draw(9),
                output_bytes: 50 * draw(9),
                ..even_cost()
            };
            let layer = model.layer("a", |scope| {
                scope.parameter(&format!("a{index}"), &[elements], Init::Constant(0.0));
                Costed(cost)
            });
            graph = graph.then(layer, &["a"], &["a"]);
        }
        let loss = model.loss(|_| Costed(LayerCost::default()));
        let graph = match seed % 3 {
            0 => graph.whole_batch_loss(loss, &["a"]),
            _ => graph.summed_loss(loss, &["a"], &[|_| 1.0]),
        };
        model.graph(graph).unwrap();
        let mut planted = Vec::from_iter((0..layers).map(|_| draw(devices as u64) as usize - 1));
        if is_chain {
            planted.sort();
        }
        let planted =
            Placement::new(&model, &[("a", GroupDevices::Each(planted))], Some(devices)).unwrap();
        let split =
            |placement: &Placement| Split::new(placement.clone(), vec![Device::Cpu; devices]);
        let held = |placement: &Placement| {
            placement.resident(&model, Kind::Float).into_iter().map(Resident::total)
        };
        let least = split(&planted).least_budgets(&model, "train", 4, 1).unwrap();
        let sizes = held(&planted)
            .zip(least)
            .map(|(held, least)| (held + least) * if is_chain { 10 } else { 11 } / 10);
        let sizes = Vec::from_iter(sizes);
        let budgets = |placement: &Placement| {
            Vec::from_iter(
                sizes.iter().zip(held(placement)).map(|(&size, held)| size as i64 - held as i64),
            )
        };

        let balanced = split(&Placement::balanced(&model, devices).unwrap());
        let found = balanced.fitting_placement(&model, &[("train", 4, 1)], budgets).unwrap();
        let mut found = split(&found.unwrap_or_else(|| panic!("none for seed {seed}")));
        let least = found.least_budgets(&model, "train", 4, 1).unwrap();
        assert!(
            least
                .iter()
                .zip(budgets(&found.placement))
                .all(|(&least, budget)| least as i64 <= budget)
        );
        found.budgets = Some(least);
        Plan::new(&model, &found, "train", 4, 1).unwrap();
    }
}
