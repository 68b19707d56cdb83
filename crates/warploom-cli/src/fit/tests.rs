use warploom_core::fuzz;

use super::*;

const H100: &str = include_str!("../../../../bench/timings/sm_90a.txt");

fn hopper() -> Target {
    Target::named("sm_90a").unwrap()
}

#[test]
fn on_timings_that_were_not_fitted_the_planner_s_choice_is_close_to_the_best() {
    let races = timings::parse(H100).unwrap();
    let sample = Sample::new(&races, true, &hopper()).unwrap();
    assert!(sample.timings() > 1500, "only {} timings are of legal plans. Take new ones.", sample.timings());
    let values = present_values(&hopper());
    for (class, regrets) in sample.regrets(&values) {
        let [mean, _] = mean_and_worst(&regrets);
        let most = if ["all", "bf16"].contains(&&*class) { 1.045 } else { 1.15 };
        assert!(mean < most, "on {class}, the planner's choice is {mean:.3} times as slow as the best");
    }
    assert!(sample.median_error(&values) < 1.09);
}

#[test]
fn a_fit_finds_the_constants_by_which_its_timings_were_made() {
    let races = timings::parse(H100).unwrap();
    let mut races = Sample::new(&races[150..400], false, &hopper()).unwrap().races;
    let truth = present_values(&hopper());
    let constants = Constants::new(truth.iter().copied());
    for (estimator, seconds) in races.iter_mut().flat_map(|race| &mut race.0) {
        *seconds = estimator(&constants);
    }
    let index = |name| Constants::TABLE.iter().position(|row| row.0 == name).unwrap();
    let (free, mut start) = (["launch", "dram_read_share", "serial_launch"].map(index), truth.clone());
    free.iter().zip([1.3, 0.8, 1.0]).for_each(|(&index, factor)| start[index] *= factor);
    let found = solve::fit(&start, &free, &races);
    assert!(
        found.iter().zip(&truth).all(|(found, truth)| (found - truth).abs() <= 0.05 * truth),
        "{found:?}"
    );
    assert_eq!(idle(&found, &free, &races), ["serial_launch=0"]);
}

#[test]
fn the_table_is_written_as_it_stands_and_a_new_architecture_gets_a_column() {
    let values = present_values(&hopper());
    assert_eq!(table(&hopper(), &values), include_str!("../../../warploom-gemm/src/planner/table.rs"));
    let wider = table(&Target::named("sm_80").unwrap(), &vec![0.5; values.len()]);
    assert!(wider.contains(r#"["generic", "sm_90a", "sm_80"]"#));
    assert_eq!(wider.matches(",     0.5]").count(), values.len());
}

#[test]
fn kept_timings_are_written_as_they_were_read() {
    assert!(timings::text(&timings::parse(H100).unwrap()) == H100);
}

#[test]
fn a_log_gives_a_race_for_each_problem_with_two_timed_plans() {
    let line = |group: &str, plan: &str, seconds: &str| {
        let problem = r#""batch":1,"m":5,"n":6,"k":128,"dtype":"bf16","layout":"nt","epilogue":"bias""#;
        format!(r#"{{"group":"{group}",{problem},"plan":"{plan}","seconds":{seconds}}}"#)
    };
    let log = [
        line("int4-a,b", "split=2,reduce=global", "2e-6"),
        line("int4-a,b", "split=3", "null"),
        line("int4-a,b", "split=1", "0.0012345"),
        line("mid", "split=1", "1e-6"),
    ];
    let kept = "= ,1,5,6,128,bf16,nt,bias,int4\n2.000 reduce=global,split=2\n1234 split=1,reduce=\n";
    assert_eq!(timings::text(&timings::parse(&log.join("\r\n")).unwrap()), [TIMINGS_HEADING, kept].concat());
    assert!(timings::parse(&line("a", "split=1", "-1")).unwrap_err().starts_with("line 1: -1 seconds"));
}

#[test]
fn damaged_timings_are_read_or_refused_in_one_line() {
    let start: String = H100.split_inclusive('\n').take(8).collect();
    for bytes in fuzz::damaged(&[&start], "= , 0 -1 nan inf tile= {} grouped", 300) {
        match timings::parse(&String::from_utf8_lossy(&bytes)) {
            Ok(races) => assert_eq!(timings::parse(&timings::text(&races)).unwrap().len(), races.len()),
            Err(why) => assert!(why.starts_with("line ") && !why.contains('\n'), "{why}"),
        }
    }
}
