import {
  Duration,
  Stack,
  Tokenization,
  aws_cloudwatch as cloudwatch,
  aws_cloudwatch_actions as actions,
  aws_iam as iam,
  aws_sns as sns,
  type aws_sqs as sqs,
} from 'aws-cdk-lib';
import { Construct } from 'constructs';
import { MINUTE, queueDepths, workerMetric } from './metrics';
import type { Queues } from './storage';

const PERIOD = Duration.minutes(5);

export class Alarms extends Construct {
  readonly topic: sns.ITopic;
  /** Those that every drainer has. */
  readonly standard: cloudwatch.IAlarm[];
  readonly ofUrgentQueue: cloudwatch.IAlarm[] = [];
  readonly ofResultsQueue: cloudwatch.IAlarm[] = [];

  constructor(scope: Construct, id: string, queues: Queues, deadline: Duration) {
    super(scope, id);
    // Not encrypted: CloudWatch cannot use the AWS-managed key, and the messages hold no job data.
    this.topic = new sns.Topic(this, 'Topic', { enforceSSL: true });
    // The TLS policy replaces the default one, which is what lets alarms publish.
    this.topic.addToResourcePolicy(
      new iam.PolicyStatement({
        principals: [new iam.ServicePrincipal('cloudwatch.amazonaws.com')],
        actions: ['sns:Publish'],
        resources: [this.topic.topicArn],
        conditions: { StringEquals: { 'aws:SourceAccount': Stack.of(this).account } },
      }),
    );

    const { queue, deadLetterQueue, urgentQueue, resultsQueue } = queues;
    const hours = Tokenization.stringifyNumber(deadline.toHours({ integral: false }));
    const late = `has waited 80% of its ${hours}-hour deadline.`;
    const stalled = 'remain, and none has finished for 30 minutes.';
    const why = `Run: drainer status --queue ${queue.queueName}`;
    this.standard = [
      this.add('DeadLetters', `Jobs have died. Run: drainer dlq list --queue ${queue.queueName}`, {
        metric: deadLetterQueue.metricApproximateNumberOfMessagesVisible({ period: PERIOD }),
        threshold: 1,
        evaluationPeriods: 1,
      }),
      this.add('Deadline', `The oldest job ${late} ${why}`, nearsDeadline(queue, hours)),
      this.add('Stalled', `Jobs ${stalled} ${why}`, isStalled(queue, queue)),
      this.add('Credentials', `The API refuses the credentials. ${why}`, isRefused(queue)),
      this.add('Failing', `Failures have held jobs back for 5 minutes. ${why}`, isFailing(queue)),
    ];
    if (urgentQueue) {
      this.ofUrgentQueue.push(
        this.add('UrgentDeadline', `The oldest urgent job ${late} ${why}`, nearsDeadline(urgentQueue, hours)),
        this.add('UrgentStalled', `Urgent jobs ${stalled} ${why}`, isStalled(urgentQueue, queue)),
      );
    }
    if (resultsQueue) {
      const description = `The oldest result ${late} Check the consumer of ${resultsQueue.queueName}.`;
      this.ofResultsQueue.push(this.add('UnreadResults', description, nearsDeadline(resultsQueue, hours)));
    }
  }

  private add(id: string, alarmDescription: string, props: cloudwatch.AlarmProps): cloudwatch.IAlarm {
    // SQS stops reporting on a queue that has long been empty.
    const treatMissingData = cloudwatch.TreatMissingData.NOT_BREACHING;
    const alarm = new cloudwatch.Alarm(this, id, { ...props, alarmDescription, treatMissingData });
    alarm.addAlarmAction(new actions.SnsAction(this.topic));
    return alarm;
  }
}

function nearsDeadline(queue: sqs.IQueue, hours: string): cloudwatch.AlarmProps {
  return {
    // CloudWatch does the arithmetic, since a template cannot do any on a parameter.
    metric: new cloudwatch.MathExpression({
      label: 'Percent of the deadline',
      expression: `100 * age / (3600 * ${hours})`,
      usingMetrics: { age: queue.metricApproximateAgeOfOldestMessage() },
      period: PERIOD,
    }),
    threshold: 80,
    evaluationPeriods: 1,
  };
}

/** Workers count every finished job under the main queue's name. */
function isStalled(watched: sqs.IQueue, main: sqs.IQueue): cloudwatch.AlarmProps {
  return {
    metric: new cloudwatch.MathExpression({
      label: 'Jobs remain and none finished',
      expression: 'IF(waiting + held + delayed > 0 AND FILL(done, 0) + FILL(dead, 0) == 0, 1, 0)',
      usingMetrics: {
        ...queueDepths(watched),
        done: workerMetric(main, 'JobsDone', 'Sum'),
        dead: workerMetric(main, 'JobsDead', 'Sum'),
      },
      period: PERIOD,
    }),
    threshold: 1,
    // Twice the default `--timeout`, so that slow jobs alone do not trip it.
    evaluationPeriods: 6,
  };
}

/** A worker keeps its jobs through an outage, so no dead letter tells of one. */
function isFailing(queue: sqs.IQueue): cloudwatch.AlarmProps {
  return {
    // The worst task's seconds in each minute. A sum would grow with the fleet.
    metric: workerMetric(queue, 'SecondsOutage', 'Maximum'),
    threshold: 30,
    // A task's reports are a little over a minute apart, so a minute may have none.
    datapointsToAlarm: 5,
    evaluationPeriods: 6,
  };
}

/** A token that has just expired, or a job that alone is forbidden, is refused among successes or briefly. */
function isRefused(queue: sqs.IQueue): cloudwatch.AlarmProps {
  return {
    metric: new cloudwatch.MathExpression({
      label: 'Refused, with none accepted',
      expression: 'IF(FILL(accepted, 0) == 0, FILL(refused, 0), 0)',
      usingMetrics: {
        refused: workerMetric(queue, 'CredentialsRefused', 'Sum'),
        accepted: workerMetric(queue, 'Replies2xx', 'Sum'),
      },
      period: MINUTE,
    }),
    threshold: 1,
    // Probes slow to one a minute, so a minute may have none.
    datapointsToAlarm: 3,
    evaluationPeriods: 5,
  };
}
