import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { runScript } from './support/script';
import { Emulator } from './support/emulator';
import type { Env } from './support/process';
import { Deployed } from './support/stack';
import { TEMPLATE } from './support/template';

const NEW = ['BaseUrl=https://api.invalid', 'Rate=10/s'];

let aws: Emulator;
before(async () => (aws = await Emulator.start()));
after(() => aws.stop());

async function deploy(args: string[], env?: Env): ReturnType<typeof runScript> {
  const ended = await runScript(aws, 'deploy', args, { env });
  assert.equal(ended.code, 0, ended.stderr);
  return ended;
}

// Side by side, because the AWS CLI sleeps 30 s between looks at a stack.
describe('scripts/deploy', { concurrency: true }, () => {
  test('it deploys to an empty account, changes nothing the second time, and upgrades in place', async () => {
    const header = 'Authorization: Bearer ${API_TOKEN}';
    const first = await deploy(['crm-sync', ...NEW, `Header=${header}`, 'Architecture=ARM64']);
    assert.match(first.stdout, /drainer enqueue jobs.jsonl --queue crm-sync/);
    assert.match(first.docker, /^buildx build --platform linux\/arm64 .*^login .*--password-stdin.*^push /ms);
    assert.equal(
      (await aws.iam.listRoles({ PathPrefix: '/aws-service-role/ecs.amazonaws.com/' })).Roles?.length,
      1,
    );
    const stack = await Deployed.find(aws, 'crm-sync');
    const before = await stack.taskDefinition();
    assert.match(before.containerDefinitions?.[0]?.image ?? '', /\/crm-sync:0123456789abcdef$/);

    const second = await deploy(['crm-sync']);
    assert.match(second.docker, /--platform linux\/arm64/);
    assert.doesNotMatch(second.docker, /^push/m);
    assert.equal((await stack.taskDefinition()).taskDefinitionArn, before.taskDefinitionArn);

    const third = await deploy(['crm-sync', '--image', 'mine', 'Rate=20/s'], {
      DOCKER_IMAGE_ID: 'f'.repeat(64),
    });
    assert.doesNotMatch(third.docker, /^buildx/m);
    assert.match(third.docker, /^tag mine \S+:f{16}$/m);
    assert.match((await stack.container()).image ?? '', /:f{16}$/);
    const { DRAINER_RATE, DRAINER_HEADER } = await stack.environment();
    assert.deepEqual([DRAINER_RATE, DRAINER_HEADER], ['20/s', header]);
  });

  test('it starts over after a first deploy that rolled back', async () => {
    // Once the emulator takes this, `emulatedTemplate` can go.
    const failed = await runScript(aws, 'deploy', ['retried', ...NEW], { template: TEMPLATE });
    assert.match(failed.stderr, /latest failures.*metric math/s);
    assert.equal(failed.code, 1);

    await deploy(['retried', ...NEW]);
    assert.equal(await (await Deployed.find(aws, 'retried')).desiredCount(), 1);
  });

  test('it refuses, before building, what cannot work', async () => {
    const TemplateBody = JSON.stringify({ Resources: { Topic: { Type: 'AWS::SNS::Topic' } } });
    await aws.cloudFormation.createStack({ StackName: 'other', TemplateBody });
    const refusals: [string[], Env, RegExp][] = [
      [[], {}, /no NAME/],
      [['Crm_Sync', ...NEW], {}, /cannot use Crm_Sync/],
      [['new', ...NEW, 'Image=x'], {}, /use --image/],
      [['new', ...NEW], { DOCKER_INFO_STATUS: '1' }, /Docker does not answer/],
      [['new', ...NEW], { AWS_REGION: '', AWS_DEFAULT_REGION: '' }, /no AWS Region/],
      [['new', ...NEW], { AWS_ACCESS_KEY_ID: '', AWS_SECRET_ACCESS_KEY: '' }, /credentials/],
      [['new', 'Rate=10/s'], {}, /needs BaseUrl/],
      [['new', ...NEW, 'MaxTask=3'], {}, /unknown parameter MaxTask\n.*MaxTasks/],
      [['new', ...NEW, 'MinTasks=11'], {}, /MinTasks \(11\) is above MaxTasks \(10\)/],
      [['new', ...NEW, '--image', 'mine', 'Architecture=X86_64'], {}, /mine is for ARM64/],
      [['other', ...NEW], {}, /not a drainer/],
    ];
    for (const [args, env, message] of refusals) {
      const { code, stderr, docker } = await runScript(aws, 'deploy', args, { env });
      assert.match(stderr, message);
      assert.equal(code, 2);
      assert.doesNotMatch(docker, /^(buildx build|push)/m);
    }
  });
});
