import { randomUUID } from 'node:crypto';
import { dirname } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type {
  DescribeServicesResponse,
  DescribeTasksResponse,
  ListTasksRequest,
  ListTasksResponse,
} from '@aws-sdk/client-ecs';
import { DRAINER, run, start, type Ended, type Env, type Running } from './process';
import { record, type Recorder } from './recorder';
import { serve } from './server';
import { present, type Deployed } from './stack';

interface Task {
  readonly process: Running;
  readonly deployment: string | undefined;
  readonly socket: string;
  isProtected: boolean;
}

/** By ARN. */
type Tasks = Map<string, Task>;

/**
 * Runs the real binary for each task that the emulator lists, which itself runs nothing. A process gets
 * its task definition's command, variables and secrets, and what Fargate adds: credentials and two endpoints.
 */
export class Fargate {
  /** Every process that has ended, whether stopped or not. */
  readonly ended: Ended[] = [];
  private readonly endings: Promise<unknown>[] = [];
  private readonly scheduler: Promise<void>;
  private stopping = false;

  private constructor(
    private readonly stack: Deployed,
    private readonly tasks: Tasks,
    /** Has every call made with the task role. */
    readonly recorder: Recorder,
    private readonly agentUrl: string,
  ) {
    this.scheduler = this.schedule();
  }

  static async start(stack: Deployed): Promise<Fargate> {
    const tasks: Tasks = new Map();
    const recorder = await record(stack.aws, {
      correct: (input, reply) => {
        correct(tasks, input, reply);
      },
    });
    const agent = await serve(({ url = '', method }, body, response) => {
      const [, arn = '', path] = url.split('/');
      const TaskArn = decodeURIComponent(arn);
      if (path === 'task') {
        return response.end(JSON.stringify({ Cluster: stack.place.cluster, TaskARN: TaskArn }));
      }
      // The agent makes this call with the task's role.
      const action = method === 'PUT' ? 'ecs:UpdateTaskProtection' : 'ecs:GetTaskProtection';
      recorder.seen.push({ action, resource: TaskArn });
      const { ProtectionEnabled } = JSON.parse(body.toString()) as { ProtectionEnabled: boolean };
      const task = tasks.get(TaskArn);
      if (task) task.isProtected = ProtectionEnabled;
      return response.end(JSON.stringify({ protection: { ProtectionEnabled, TaskArn } }));
    });
    const fargate = new Fargate(stack, tasks, recorder, agent.url);
    stack.aws.dependents.push(fargate);
    return fargate;
  }

  get running(): number {
    return this.endings.length - this.ended.length;
  }

  get hasProtectedTask(): boolean {
    return [...this.tasks.values()].some((task) => task.isProtected);
  }

  /** Of the tasks that are running. */
  get logs(): string {
    return [...this.tasks.values()].map((task) => task.process.output.stderr).join('');
  }

  async healthCheck(): Promise<Ended> {
    const [, , ...args] = present((await this.stack.container()).healthCheck?.command);
    const { socket } = present([...this.tasks.values()][0]);
    return run(DRAINER, args, { ...(await this.environment()), DRAINER_HEALTH_SOCKET: socket });
  }

  async stop(): Promise<void> {
    this.stopping = true;
    await this.scheduler;
    for (const task of this.tasks.values()) void task.process.stop();
    this.tasks.clear();
    await Promise.all(this.endings);
  }

  private async schedule(): Promise<void> {
    while (!this.stopping) {
      // The cluster goes when its stack is deleted.
      const { cluster, service } = this.stack.place;
      const listing = this.stack.aws.ecs.listTasks({ cluster, serviceName: service });
      const taskArns = (await listing.catch(() => undefined))?.taskArns ?? [];
      for (const [arn, task] of this.tasks) {
        if (taskArns.includes(arn) || task.isProtected) continue;
        void task.process.stop();
        this.tasks.delete(arn);
      }
      for (const arn of taskArns) if (!this.tasks.has(arn)) await this.launch(arn);
      await sleep(250);
    }
  }

  private async launch(arn: string): Promise<void> {
    // Every worker on this machine shares one network, and so would share the usual name.
    const socket = randomUUID();
    const own = `${this.agentUrl}/${encodeURIComponent(arn)}`;
    const env = {
      ...(await this.environment()),
      DRAINER_HEALTH_SOCKET: socket,
      ECS_CONTAINER_METADATA_URI_V4: own,
      ECS_AGENT_URI: own,
    };
    const { deployments } = await this.stack.service();
    const deployment = deployments?.find((each) => each.status === 'PRIMARY')?.id;
    const process = start(DRAINER, present((await this.stack.container()).command), env);
    this.tasks.set(arn, { process, deployment, socket, isProtected: false });
    this.endings.push(process.ended.then((ended) => this.ended.push(ended)));
  }

  private async environment(): Promise<Env> {
    // As in the image, the binary is on the path.
    const PATH = `${dirname(DRAINER)}:${this.recorder.env.PATH ?? ''}`;
    const env: Env = { ...this.recorder.env, PATH, ...(await this.stack.environment()) };
    for (const { name, valueFrom } of (await this.stack.container()).secrets ?? []) {
      const args = ['get-secret-value', '--secret-id', present(valueFrom), '--query', 'SecretString'];
      env[present(name)] = (await this.stack.aws.cli('secretsmanager', ...args)) as string;
    }
    return env;
  }
}

/** In ECS, unlike the emulator, `startedBy` is the deployment's id, and a protected task goes on counting. */
function correct(
  tasks: Tasks,
  { startedBy }: ListTasksRequest,
  reply: DescribeServicesResponse & DescribeTasksResponse & ListTasksResponse,
): void {
  const tasksOf = (id: string | undefined): string[] =>
    [...tasks].filter(([, task]) => task.deployment === id).map(([arn]) => arn);
  for (const task of reply.tasks ?? []) task.startedBy = tasks.get(present(task.taskArn))?.deployment;
  for (const each of reply.services?.[0]?.deployments ?? []) each.runningCount = tasksOf(each.id).length;
  if (startedBy) reply.taskArns = tasksOf(startedBy);
}
