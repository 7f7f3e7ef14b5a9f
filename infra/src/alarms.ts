import {
  Duration,
  Stack,
  Tokenization,
  aws_cloudwatch as cloudwatch,
  aws_cloudwatch_actions as actions,
  aws_iam as iam,
  aws_sns as sns,
} from 'aws-cdk-lib';
import { Construct } from 'constructs';
import { queueDepths, workerMetric } from './metrics';
import type { Queues } from './storage';

const PERIOD = Duration.minutes(5);

export class Alarms extends Construct {
  readonly topic: sns.ITopic;
  readonly all: cloudwatch.IAlarm[] = [];

  constructor(scope: Construct, id: string, { queue, deadLetterQueue }: Queues, deadline: Duration) {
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

    this.add('DeadLetters', {
      alarmDescription: `Jobs have died. Run: drainer dlq list --queue ${queue.queueName}`,
      metric: deadLetterQueue.metricApproximateNumberOfMessagesVisible({ period: PERIOD }),
      threshold: 1,
      evaluationPeriods: 1,
    });

    const why = `Run: drainer status --queue ${queue.queueName}`;
    // CloudWatch does the arithmetic, since a template cannot do any on a parameter.
    const hours = Tokenization.stringifyNumber(deadline.toHours({ integral: false }));
    this.add('Deadline', {
      alarmDescription: `The oldest job has waited 80% of its ${hours}-hour deadline. ${why}`,
      metric: new cloudwatch.MathExpression({
        label: 'Percent of the deadline',
        expression: `100 * age / (3600 * ${hours})`,
        usingMetrics: { age: queue.metricApproximateAgeOfOldestMessage() },
        period: PERIOD,
      }),
      threshold: 80,
      evaluationPeriods: 1,
    });

    // Twice the default `--timeout`, so that slow jobs alone do not trip it.
    this.add('Stalled', {
      alarmDescription: `Jobs remain, and none has finished for 30 minutes. ${why}`,
      metric: new cloudwatch.MathExpression({
        label: 'Jobs remain and none finished',
        expression: 'IF(waiting + held + delayed > 0 AND FILL(done, 0) + FILL(dead, 0) == 0, 1, 0)',
        usingMetrics: {
          ...queueDepths(queue),
          done: workerMetric(queue, 'JobsDone', 'Sum'),
          dead: workerMetric(queue, 'JobsDead', 'Sum'),
        },
        period: PERIOD,
      }),
      threshold: 1,
      evaluationPeriods: 6,
    });
  }

  private add(id: string, props: cloudwatch.AlarmProps): void {
    // SQS stops reporting on a queue that has long been empty.
    const treatMissingData = cloudwatch.TreatMissingData.NOT_BREACHING;
    const alarm = new cloudwatch.Alarm(this, id, { ...props, treatMissingData });
    alarm.addAlarmAction(new actions.SnsAction(this.topic));
    this.all.push(alarm);
  }
}
