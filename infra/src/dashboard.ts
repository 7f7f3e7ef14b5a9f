import { Duration, aws_cloudwatch as cloudwatch } from 'aws-cdk-lib';
import type { Construct } from 'constructs';
import { MINUTE, queueDepths, workerMetric } from './metrics';
import type { Queues } from './storage';

export function createDashboard(
  scope: Construct,
  { queue, deadLetterQueue }: Queues,
  alarms: cloudwatch.IAlarm[],
): cloudwatch.Dashboard {
  const metric = (name: string, statistic: string, label: string): cloudwatch.Metric =>
    workerMetric(queue, name, statistic).with({ label });
  const flow = new cloudwatch.MathExpression({
    label: 'Sent',
    expression: 'requests / PERIOD(requests)',
    usingMetrics: { requests: workerMetric(queue, 'Requests', 'Sum') },
    period: MINUTE,
  });
  const percentiles = ['p50', 'p90', 'p99'].map((name) => metric('RequestDuration', name, name));

  return new cloudwatch.Dashboard(scope, 'Dashboard', {
    defaultInterval: Duration.hours(3),
    // A longer period would add up several minutes of slots and tasks.
    periodOverride: cloudwatch.PeriodOverride.INHERIT,
    widgets: [
      [new cloudwatch.AlarmStatusWidget({ title: 'Alarms', alarms, width: 24, height: 2 })],
      [
        graph('Flow against the limit', 'Requests a second', [flow, metric('RateLimit', 'Maximum', 'Limit')]),
        graph('Backlog', 'Jobs', Object.values(queueDepths(queue))),
        graph('Time left', 'Seconds', [metric('EtaSeconds', 'Maximum', 'ETA')]),
      ],
      [
        graph('Slots', 'Slots', [metric('SlotsBusy', 'Sum', 'Busy'), metric('Slots', 'Sum', 'All')]),
        graph('Tasks', 'Tasks', [metric('Slots', 'SampleCount', 'Reporting')]),
        graph('Request duration', 'Milliseconds', percentiles),
      ],
      [
        graph('Finished', 'Jobs a minute', [
          metric('JobsDone', 'Sum', 'Done'),
          metric('JobsDead', 'Sum', 'Dead'),
        ]),
        graph('Throttles and retries', 'Replies a minute', [
          metric('Throttles', 'Sum', 'Throttles'),
          metric('Retries', 'Sum', 'Retries'),
        ]),
        graph('Dead letters', 'Jobs', [queueDepths(deadLetterQueue).waiting]),
      ],
    ],
  });
}

function graph(title: string, label: string, left: cloudwatch.IMetric[]): cloudwatch.GraphWidget {
  return new cloudwatch.GraphWidget({
    title,
    left,
    leftYAxis: { label, min: 0, showUnits: false },
    width: 8,
  });
}
