import assert from 'node:assert/strict';
import { describe, test, type TestContext } from 'node:test';
import { toYaml } from '../../template/yaml';
import { ACCOUNT, Emulator, REGION } from '../support/emulator';
import { Fargate } from '../support/fargate';
import { DRAINER, eventually, type Ended } from '../support/process';
import { runScript } from '../support/script';
import { serve } from '../support/server';
import { Deployed } from '../support/stack';
import { emulatedTemplate, parseTemplate } from '../support/template';

/** The emulator checks no task's health. So the script's bad flag adds an alarm that it refuses to make. */
function templateThatRollsBack(): string {
  const template = parseTemplate(emulatedTemplate());
  template.Conditions.CannotStart = { 'Fn::Equals': [{ Ref: 'Flags' }, '--no-such-flag'] };
  template.Resources.Refused = {
    Type: 'AWS::CloudWatch::Alarm',
    Condition: 'CannotStart',
    Properties: { Metrics: [{ Id: 'one', Expression: '1' }] },
  };
  return toYaml(template);
}

async function smoke(t: TestContext, template: string): Promise<Ended & { aws: Emulator; requests: number }> {
  const aws = await Emulator.start();
  t.after(() => aws.stop());
  let requests = 0;
  const api = await serve((_request, _body, response) => response.end(String(++requests)));
  const ended = runScript(aws, 'smoke', [`${api.url}/ping`], { env: { DRAINER_BIN: DRAINER }, template });

  let name = '';
  await eventually('its stack', async () => {
    const { Stacks = [] } = await aws.cloudFormation.describeStacks();
    name = Stacks.find((stack) => stack.StackStatus === 'CREATE_COMPLETE')?.StackName ?? '';
    return name !== '';
  });
  await Fargate.start(await Deployed.find(aws, name));
  // On AWS, CloudWatch takes this from the task's logs.
  const MetricData = [{ MetricName: 'JobsDone', Dimensions: [{ Name: 'Queue', Value: name }], Value: 1 }];
  await aws.cloudWatch.putMetricData({ Namespace: 'Drainer', MetricData });

  const result = await ended;
  t.diagnostic(result.stdout);
  assert.doesNotMatch(result.stdout, new RegExp(`${ACCOUNT}|127.0.0.1`));
  return { ...result, aws, requests };
}

function verdicts({ stdout }: Ended): string | undefined {
  return stdout.match(/^(ok|FAILED|skipped)/gm)?.join(' ');
}

describe('scripts/smoke', { concurrency: true }, () => {
  test('it passes, and leaves only the bucket of templates', async (t) => {
    const { aws, requests, ...ended } = await smoke(t, templateThatRollsBack());
    assert.equal(verdicts(ended), 'ok ok ok ok ok ok ok ok', ended.stdout + ended.stderr);
    assert.equal(ended.code, 0);
    assert.equal(requests, 42);
    assert.deepEqual(
      (await aws.s3.listBuckets()).Buckets?.map(({ Name }) => Name),
      [`drainer-templates-${ACCOUNT}-${REGION}`],
    );
    assert.deepEqual((await aws.sqs.listQueues()).QueueUrls ?? [], []);
  });

  test('when a bad deploy is not rolled back, it says so, tries the rest and keeps the stack', async (t) => {
    const { aws, ...ended } = await smoke(t, emulatedTemplate());
    assert.equal(verdicts(ended), 'ok ok ok ok ok FAILED ok skipped', ended.stdout + ended.stderr);
    assert.match(ended.stdout, /is rolled back .*: the deploy succeeded$/m);
    assert.equal(ended.code, 1);
    assert.equal((await aws.cloudFormation.describeStacks()).Stacks?.length, 1);
  });
});
