use crate::support::*;

#[test]
fn workers_and_queues_on_one_budget_share_its_rate() {
    let aws = Aws::start();
    let api = Api::ok();
    aws.sqs("CreateQueue", json!({"QueueName": "other"}));
    let dir = aws.dir(&api, &jobs(30));
    let queues = ["--queue jobs", "--queue jobs", "--queue other"];
    queues[1..]
        .iter()
        .for_each(|queue| drop(dir.run(&format!("enqueue jobs {queue}"), 0)));
    let flags = "--rate 10/s --table limits --budget crm --dlq dead --out none --until-empty";
    queues
        .map(|queue| dir.start(&format!("work {queue} {flags}")))
        .into_iter()
        .for_each(|worker| drop(worker.exits(0)));
    assert_eq!(api.count(), 60);
    assert!(api.seconds(0, 59) > 5.5);
}

#[test]
fn a_quota_and_a_cap_are_shared_and_the_quota_outlives_the_workers() {
    let aws = Aws::start();
    let api = Api::start(|_| status(200).after(300));
    aws.tag(json!({"drainer:table": "limits"}));
    let dir = aws.dir(&api, &jobs(30));
    dir.run("enqueue jobs", 0);
    for _ in 0..2 {
        let workers = [(); 2].map(|()| dir.start("work --quota 12/d --max-in-flight 3"));
        api.wait_for(12);
        eventually("the quota to show", || {
            dir.run("status --json", 0).lines()[0]["bottleneck"] == "quota"
        });
        workers.into_iter().for_each(|worker| drop(worker.stop(0)));
    }
    assert_eq!(api.count(), 12);
    assert!(api.most_open() <= 3);
}

#[test]
fn a_clock_far_from_the_tables_sends_nothing_and_says_so() {
    let aws = Aws::start();
    let api = Api::ok();
    let table = Api::start(|_| {
        status(200)
            .header("date", "Sun, 06 Nov 2022 08:49:00 GMT")
            .body("{}")
    });
    aws.send("/a");
    let dir = aws
        .dir(&api, "")
        .with("AWS_ENDPOINT_URL_DYNAMODB", &table.url);
    dir.start("work --rate 9/s --table limits")
        .says("from DynamoDB's; synchronise it");
    assert_eq!(api.count(), 0);
}

#[test]
fn on_ecs_a_limit_needs_a_table_or_a_share() {
    let aws = Aws::start();
    let api = Api::ok();
    let ecs = Ecs::start(2);
    let dir = ecs.hosting(aws.dir(&api, &jobs(11)));
    dir.run("enqueue jobs", 0);
    dir.refuses("work --rate 22/s", "give --table to share it; or --share N");
    dir.run("work --rate 22/s --share 4 --until-empty", 0);
    assert!(api.seconds(0, 10) > 1.7);
    ecs.service().clock_error_ms = 40.0;
    dir.start("work --rate 22/s --table limits")
        .says("clock may be 40ms off");
}

#[test]
fn enqueue_wakes_the_service_and_the_scaler_grows_it_and_returns_it_to_zero() {
    let aws = Aws::start();
    let api = Api::start(|_| status(200).after(600));
    let ecs = Ecs::start(0);
    aws.tag(json!({"drainer:table": "limits", "drainer:service": "jobs/drainer"}));
    let dir = ecs.hosting(aws.dir(&api, &jobs(30)));
    dir.run("enqueue jobs", 0);
    let worker = dir.start("work --concurrency 2 --max-tasks 4 --scale-in-after 1s");
    eventually("zero tasks", || {
        api.count() == 30 && ecs.service().desired == 0
    });
    assert_eq!(ecs.service().updates[..2], [1, 4]);
    assert_has(
        &worker.err(),
        r#""message":"scaling from 1 to 4 tasks","wanted":4,"jobs":"#,
    );

    // A job arrives as the last task is being stopped.
    aws.on(
        "jobs",
        "SendMessage",
        json!({"MessageBody": "/late", "DelaySeconds": 600}),
    );
    worker.stop(0);
    assert_eq!(ecs.service().desired, 1);
}

#[test]
fn the_wait_before_scaling_in_goes_on_when_another_task_becomes_the_scaler() {
    let aws = Aws::start();
    let api = Api::ok();
    let ecs = Ecs::start(4);
    aws.tag(json!({"drainer:table": "limits", "drainer:service": "jobs/drainer"}));
    let dir = ecs.reached_from(aws.dir(&api, ""));
    let first = dir.start("work --max-tasks 4 --scale-in-after 1h --log debug");
    first.says("staying at 4 tasks");
    first.stop(0);
    let second = dir.start("work --max-tasks 4 --scale-in-after 500ms --log debug");
    second.says("scaling from 4 to 0 tasks");
    assert!(
        !second.err().contains("staying at 4 tasks"),
        "{}",
        second.err()
    );
}

#[test]
fn a_pin_holds_against_the_scaler_and_enqueue_until_auto() {
    let aws = Aws::start();
    let api = Api::ok();
    let ecs = Ecs::start(1);
    let dir = ecs
        .reached_from(aws.dir(&api, &jobs(1)))
        .with("DRAINER_TABLE", "limits")
        .with("DRAINER_SERVICE", "jobs/drainer");
    dir.run("scale 0", 0);
    dir.run("enqueue jobs", 0);
    assert_has(
        &dir.run("status", 0).out(),
        "`drainer scale 0` overrides the scaler",
    );
    let worker = dir.start("work --min-tasks 3 --max-tasks 3 --service jobs/drainer --log debug");
    worker.says("staying at 0 tasks");
    assert_eq!(ecs.service().updates, [0]);
    dir.run("scale --auto", 0);
    eventually("the fixed fleet", || ecs.service().desired == 3);
}

#[test]
fn a_task_is_protected_while_it_runs_a_job_and_asks_again_when_refused() {
    let aws = Aws::start();
    let api = Api::start(|_| status(200).after(9000));
    let ecs = Ecs::start(2);
    ecs.service().refuses_protection = true;
    aws.send("/long");
    let dir = ecs.hosting(aws.dir(&api, ""));
    let worker = dir.start("work --out -");
    worker.says("DEPLOYMENT_BLOCKED");
    ecs.service().refuses_protection = false;
    eventually("protection", || ecs.service().is_protected);
    eventually("its end", || !ecs.service().is_protected);
    assert_eq!(worker.lines().len(), 1);
}

#[test]
fn a_busy_task_retires_when_superseded_or_surplus() {
    std::thread::scope(|scope| {
        for (deployment, desired, said) in [
            ("second", 2, "superseded by a deploy"),
            ("first", 1, "surplus to the desired count"),
        ] {
            scope.spawn(move || {
                let aws = Aws::start();
                let api = Api::start(|_| status(200).after(1000));
                let ecs = Ecs::start(desired);
                ecs.service().newest_deployment = deployment;
                let dir = ecs.hosting(aws.dir(&api, &jobs(100)));
                dir.run("enqueue jobs", 0);
                let worker = dir.start("work --concurrency 2 --out -");
                eventually("protection", || ecs.service().is_protected);
                worker.says(said);
                eventually("its end", || {
                    !ecs.service().is_protected && aws.counts("jobs")[1] == 0
                });
                assert_eq!(
                    (worker.lines().len(), aws.counts("jobs")[0]),
                    (api.count(), 100 - api.count() as u64)
                );
            });
        }
    });
}

#[test]
fn an_old_task_is_protected_for_a_whole_job_and_stays_until_a_new_one_is_healthy() {
    let aws = Aws::start();
    let ecs = Ecs::start(2);
    ecs.service().newest_deployment = "second";
    ecs.service().is_other_healthy = false;
    let dir = ecs.hosting(aws.dir(&Api::start(|_| status(200).after(1000)), &jobs(100)));
    dir.run("enqueue jobs", 0);
    let worker = dir.start("work --concurrency 1 --timeout 2h --log debug");
    worker.says("standing has not changed");
    assert!(ecs.service().protected_minutes >= 120 && !worker.err().contains("superseded"));
}
