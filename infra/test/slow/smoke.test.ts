import assert from 'node:assert/strict';
import { test } from 'node:test';
import { Emulator } from '../support/emulator';
import { Fargate } from '../support/fargate';
import { DRAINER, eventually } from '../support/process';
import { runScript } from '../support/script';
import { serve } from '../support/server';
import { Deployed } from '../support/stack';

test('scripts/smoke passes on the emulator, and leaves nothing behind', async (t) => {
  const aws = await Emulator.start();
  t.after(() => aws.stop());
  let requests = 0;
  const api = await serve((_request, _body, response) => response.end(String(++requests)));
  const smoke = runScript(aws, 'smoke', [`${api.url}/ping`], { env: { DRAINER_BIN: DRAINER } });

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

  const { code, stdout, stderr } = await smoke;
  assert.equal(code, 0, stdout + stderr);
  assert.equal(requests, 21);
  assert.deepEqual((await aws.s3.listBuckets()).Buckets ?? [], []);
  assert.deepEqual((await aws.sqs.listQueues()).QueueUrls ?? [], []);
});
