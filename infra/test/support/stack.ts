import assert from 'node:assert/strict';
import type { CreateStackInput, Stack } from '@aws-sdk/client-cloudformation';
import type { ContainerDefinition, Service, TaskDefinition } from '@aws-sdk/client-ecs';
import type { Emulator } from './emulator';
import { REQUIRED } from './options';
import { eventually, type Env } from './process';
import { emulatedTemplate } from './template';

export function present<T>(value: T | undefined): T {
  assert.ok(value !== undefined, 'the reply lacks a field');
  return value;
}

/** The committed template, as the emulator deployed it. */
export class Deployed {
  private constructor(
    readonly aws: Emulator,
    readonly name: string,
    /** Physical ids by logical id. */
    readonly ids: ReadonlyMap<string | undefined, string | undefined>,
  ) {}

  static async create(
    aws: Emulator,
    name: string,
    parameters: Env = {},
    template?: string,
  ): Promise<Deployed> {
    await aws.cloudFormation.createStack(await request(aws, name, parameters, template));
    return Deployed.find(aws, name);
  }

  static async find(aws: Emulator, name: string): Promise<Deployed> {
    await settle(aws, name);
    const { StackResources = [] } = await aws.cloudFormation.describeStackResources({ StackName: name });
    const ids = new Map(StackResources.map((each) => [each.LogicalResourceId, each.PhysicalResourceId]));
    return new Deployed(aws, name, ids);
  }

  id(logicalId: string): string {
    return present(this.ids.get(logicalId));
  }

  async update(parameters: Env): Promise<void> {
    await this.aws.cloudFormation.updateStack(await request(this.aws, this.name, parameters));
    await settle(this.aws, this.name);
  }

  /** As the console would, with none of `infra/teardown`. */
  async delete(): Promise<void> {
    await this.aws.cloudFormation.deleteStack({ StackName: this.name });
    await eventually('the stack to go', () => describe(this.aws, this.name).then(() => false, Boolean));
  }

  async outputs(): Promise<Env> {
    const { Outputs = [] } = await describe(this.aws, this.name);
    return Object.fromEntries(Outputs.map((each) => [present(each.OutputKey), present(each.OutputValue)]));
  }

  async output(key: string): Promise<string> {
    return present((await this.outputs())[key]);
  }

  queueName(logicalId: string): string {
    return this.id(logicalId).replace(/.*\//, '');
  }

  async queueTags(): Promise<Env> {
    return (await this.aws.sqs.listQueueTags({ QueueUrl: this.id('Jobs') })).Tags ?? {};
  }

  /** The names of its cluster and its service. */
  get place(): { cluster: string; service: string } {
    const [, cluster, service] = this.id('WorkersService').split('/');
    return { cluster: present(cluster), service: present(service) };
  }

  async service(): Promise<Service> {
    const { cluster, service } = this.place;
    const { services } = await this.aws.ecs.describeServices({ cluster, services: [service] });
    return present(services?.[0]);
  }

  async desiredCount(): Promise<number> {
    return present((await this.service()).desiredCount);
  }

  async setDesiredCount(desiredCount: number): Promise<void> {
    await this.aws.ecs.updateService({ ...this.place, desiredCount });
  }

  /** Calls the wake function, and returns its verdict. */
  async wake(): Promise<unknown> {
    const { Payload } = await this.aws.lambda.invoke({ FunctionName: this.id('WakeFunction') });
    return JSON.parse(present(Payload).transformToString());
  }

  async taskDefinition(): Promise<TaskDefinition> {
    const { taskDefinition } = await this.service();
    // The emulator leaves some keys in CloudFormation's upper case, which the SDK would drop.
    const reply = await fetch(this.aws.url, {
      method: 'POST',
      headers: { 'X-Amz-Target': 'AmazonEC2ContainerServiceV20141113.DescribeTaskDefinition' },
      body: JSON.stringify({ taskDefinition }),
    });
    const text = (await reply.text()).replace(/(?<!\\)"[A-Z](?=\w*":)/g, (start) => start.toLowerCase());
    return (JSON.parse(text) as { taskDefinition: TaskDefinition }).taskDefinition;
  }

  async container(): Promise<ContainerDefinition> {
    return present((await this.taskDefinition()).containerDefinitions?.[0]);
  }

  async environment(): Promise<Env> {
    const { environment = [] } = await this.container();
    return Object.fromEntries(environment.map(({ name, value }) => [present(name), present(value)]));
  }
}

async function request(
  aws: Emulator,
  name: string,
  parameters: Env,
  template?: string,
): Promise<CreateStackInput> {
  const [Bucket, Key] = ['test-templates', name];
  await aws.s3.createBucket({ Bucket });
  await aws.s3.putObject({ Bucket, Key, Body: emulatedTemplate(template) });
  return {
    StackName: name,
    TemplateURL: `${aws.url}/${Bucket}/${Key}`,
    Capabilities: ['CAPABILITY_IAM'],
    Parameters: Object.entries({ ...REQUIRED, ...parameters }).map(([ParameterKey, ParameterValue]) => ({
      ParameterKey,
      ParameterValue,
    })),
  };
}

async function describe(aws: Emulator, name: string): Promise<Stack> {
  return present((await aws.cloudFormation.describeStacks({ StackName: name })).Stacks?.[0]);
}

async function settle(aws: Emulator, name: string): Promise<void> {
  await eventually(
    `stack ${name}`,
    async () => !(await describe(aws, name)).StackStatus?.endsWith('IN_PROGRESS'),
  );
  const { StackEvents = [] } = await aws.cloudFormation.describeStackEvents({ StackName: name });
  const failure = StackEvents.find((event) => event.ResourceStatus?.endsWith('FAILED'))?.ResourceStatusReason;
  assert.match(present((await describe(aws, name)).StackStatus), /^(CREATE|UPDATE)_COMPLETE$/, failure);
}
