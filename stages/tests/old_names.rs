//! Names that were released, and have been replaced since, still compile and mean the same.

#[test]
#[allow(deprecated)]
fn the_old_names_stand_for_the_new_ones() {
    use baton_stages::{frozen, frozen_in_time};
    let group: baton_runtime::ProcessGroup = baton_runtime::Group::default();
    assert_eq!(group.size(), 1);
    assert_eq!(frozen::Config::default(), frozen_in_time::Config::default());
    assert_eq!(frozen::weights::Inflation::Zeros, frozen_in_time::weights::Inflation::Zeros);
}
