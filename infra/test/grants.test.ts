import assert from 'node:assert/strict';
import { test } from 'node:test';
import { referenceOf, rewrite, type Resource } from '../template/json';
import { KEY, REQUESTS, REQUIRED, ROTATION } from './support/options';
import type { Env } from './support/process';
import { resolve } from './support/resolve';
import { parseTemplate } from './support/template';

// CloudFormation updates what stays, then waits for the new tasks, and only then deletes what goes.
// Old tasks run all through that wait.

const template = parseTemplate();
const ALL = { ...REQUESTS, ...ROTATION, KmsKeyArn: KEY };

function taskPolicies(parameters: Env): Record<string, Resource> {
  const all = Object.entries(resolve(template, { ...REQUIRED, ...parameters }).Resources);
  return Object.fromEntries(all.filter(([, each]) => String(each.Properties?.Roles) === '<TaskTaskRole>'));
}

function statements(policies: Record<string, Resource>): string[] {
  return Object.values(policies)
    .flatMap(({ Properties }) => (Properties?.PolicyDocument as { Statement: unknown[] }).Statement)
    .map((statement) => JSON.stringify(statement))
    .sort();
}

for (const [option, off] of Object.entries({
  UrgentQueue: 'false',
  ResultsQueue: 'false',
  SaveKey: '',
  SecretPrefix: '',
  RefreshTokenPrefix: '',
  KmsKeyArn: '',
})) {
  test(`old tasks keep their grants while a deploy turns ${option} off`, () => {
    const [before, after] = [taskPolicies(ALL), taskPolicies({ ...ALL, [option]: off })];
    assert.deepEqual(statements({ ...before, ...after }), statements(before));
    assert.equal(statements(after).length, statements(before).length - 1);
  });
}

test('every grant is made before new tasks start', () => {
  const { DependsOn = [], Metadata } = template.Resources.WorkersService ?? {};
  const awaited = [...DependsOn];
  rewrite(Metadata, (value) => {
    awaited.push(...[referenceOf(value) ?? []].flat());
    return value;
  });
  for (const id of Object.keys(taskPolicies(ALL))) assert.ok(awaited.includes(id), id);
});
