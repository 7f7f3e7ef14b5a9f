import assert from 'node:assert/strict';
import { readFileSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import type { Resource } from '../template/json';
import { KEY, REQUESTS, REQUIRED, ROTATION } from './support/options';
import { ROOT } from './support/process';
import { resolve } from './support/resolve';
import { parseTemplate } from './support/template';

// `fleet/` checks the policies against the binary's recorded calls. These need no run.
const { Resources } = resolve(parseTemplate(), { ...REQUIRED, ...REQUESTS, ...ROTATION, KmsKeyArn: KEY });

interface Statement {
  readonly Action: string | string[];
  readonly Resource: string;
}

function statementsOf(policy: Resource | undefined): Statement[] {
  return (policy?.Properties?.PolicyDocument as { Statement: Statement[] }).Statement;
}

const ofWorker = Object.values(Resources)
  .filter(({ Properties }) => String(Properties?.Roles) === '<TaskTaskRole>')
  .flatMap(statementsOf);

test("the page of what a worker needs has a row for each statement of the task's role", () => {
  const page = readFileSync(join(ROOT, 'docs/requirements.md'), 'utf8');
  const rows = [...page.matchAll(/\| ((?:`\w+:[A-Z]\w+`(?:, )?)+) \|$/gm)].map(([, cell = '']) =>
    cell.replaceAll('`', '').split(', '),
  );
  const sorted = (lists: string[][]): string[] => lists.map((actions) => actions.sort().join()).sort();
  assert.deepEqual(sorted(rows), sorted(ofWorker.map(({ Action }) => [Action].flat())));
});

test('the worker or the operator is granted every action that the binary names in its errors', () => {
  const folder = join(ROOT, 'src/aws');
  const source = readdirSync(folder, { recursive: true, encoding: 'utf8' })
    .filter((file) => file.endsWith('.rs'))
    .map((file) => readFileSync(join(folder, file), 'utf8'))
    .join('');
  const named: string[] = source.match(/(?<=")[a-z0-9]+:[A-Z][A-Za-z]+(?=")/g) ?? [];
  assert.ok(named.includes('sqs:ReceiveMessage'), 'the search finds nothing');

  const granted = [...ofWorker, ...statementsOf(Resources.Operator)].flatMap(({ Action }) => Action);
  assert.deepEqual(
    named.filter((action) => !granted.includes(action)),
    [],
  );
});

test('a consumer may take from the results queue, and nothing else', () => {
  const calls = [
    'GetQueueUrl',
    'GetQueueAttributes',
    'ReceiveMessage',
    'DeleteMessage',
    'ChangeMessageVisibility',
  ];
  const { Consumer } = resolve(parseTemplate(), { ...REQUIRED, ...REQUESTS }).Resources;
  assert.deepEqual(statementsOf(Consumer), [
    { Effect: 'Allow', Action: calls.map((call) => `sqs:${call}`), Resource: '<ResultMessages.Arn>' },
  ]);
});
