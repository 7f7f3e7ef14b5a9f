import { Token } from 'aws-cdk-lib';
import type { DrainerProps } from './props';

export const DEFAULT_MIN_TASKS = 0;
export const DEFAULT_MAX_TASKS = 10;

/** Settings that the roles, tags, alarms and wake function rely on, or that have a prop of their own. */
export const RESERVED_FLAGS: readonly string[] = [
  ...['queue', 'dlq', 'table', 'budget', 'share', 'service', 'out', 'metrics', 'until-empty'],
  ...['rate', 'base-url', 'forward', 'min-tasks', 'max-tasks'],
];

/** Finds at synthesis what would otherwise be ignored, or crash a task minutes into a deploy. */
export function problems(props: DrainerProps): string[] {
  return [...settingProblems(props), ...sizeProblems(props), ...resourceProblems(props)];
}

function* settingProblems({ environment, secrets, baseUrl, sidecar }: DrainerProps): Generator<string> {
  const given = { ...environment, ...secrets };
  for (const flag of RESERVED_FLAGS) {
    const variable = `DRAINER_${flag.toUpperCase().replaceAll('-', '_')}`;
    if (variable in given) yield `${variable} is the construct's to set: use its prop, if it has one`;
  }
  if ([baseUrl, sidecar, given.DRAINER_EXEC].filter(Boolean).length > 1) {
    yield 'give only one of baseUrl, sidecar and DRAINER_EXEC';
  }
}

function* sizeProblems(props: DrainerProps): Generator<string> {
  const { minTasks: min = DEFAULT_MIN_TASKS, maxTasks: max = DEFAULT_MAX_TASKS } = props;
  if (Token.isUnresolved(min) || Token.isUnresolved(max)) return;
  if (!Number.isInteger(min) || !Number.isInteger(max) || min < 0 || max < Math.max(min, 1)) {
    yield `minTasks (${min}) and maxTasks (${max}) must be whole, with 0 <= minTasks <= maxTasks and 1 <= maxTasks`;
  }
}

function* resourceProblems(props: DrainerProps): Generator<string> {
  const { queue, deadLetterQueue, queueName } = props;
  if (!queue !== !deadLetterQueue) yield 'give queue and deadLetterQueue together';
  if (queue && queueName) yield 'queueName names a new queue, so it cannot go with queue';
  if (queue?.fifo || deadLetterQueue?.fifo || queueName?.endsWith('.fifo')) {
    yield 'FIFO queues are not supported: jobs are independent';
  }
  if (props.vpcSubnets && !props.vpc) yield 'vpcSubnets needs vpc';
}
