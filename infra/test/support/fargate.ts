import { setTimeout as sleep } from 'node:timers/promises';
import { DRAINER, run, start, type Ended, type Env, type Running } from './process';
import { record, type Recorder } from './recorder';
import { serve } from './server';
import { present, type Deployed } from './stack';

/**
 * Runs the real binary for each task that the emulator lists, which itself runs nothing. A process gets
 * its task definition's command, variables and secrets, and what Fargate adds: credentials and two endpoints.
 */
export class Fargate {
  /** Every process that has ended, whether stopped or not. */
  readonly ended: Ended[] = [];
  private readonly tasks = new Map<string, Running>();
  private readonly endings: Promise<unknown>[] = [];
  private readonly scheduler: Promise<void>;
  private stopping = false;

  private constructor(
    private readonly stack: Deployed,
    /** Has every call made with the task role. */
    readonly recorder: Recorder,
    private readonly agentUrl: string,
  ) {
    this.scheduler = this.schedule();
  }

  static async start(stack: Deployed): Promise<Fargate> {
    const recorder = await record(stack.aws);
    const agent = await serve((request, body, response) => {
      const [, task = '', path] = (request.url ?? '').split('/');
      const TaskArn = decodeURIComponent(task);
      if (path === 'task')
        return response.end(JSON.stringify({ Cluster: stack.id('Cluster'), TaskARN: TaskArn }));
      // The agent makes this call with the task's role.
      const action = request.method === 'PUT' ? 'ecs:UpdateTaskProtection' : 'ecs:GetTaskProtection';
      recorder.seen.push({ action, resource: TaskArn });
      const { ProtectionEnabled = false } = JSON.parse(body.toString() || '{}') as {
        ProtectionEnabled?: boolean;
      };
      return response.end(JSON.stringify({ protection: { ProtectionEnabled, TaskArn } }));
    });
    const fargate = new Fargate(stack, recorder, agent.url);
    stack.aws.dependents.push(fargate);
    return fargate;
  }

  get running(): number {
    return this.endings.length - this.ended.length;
  }

  async healthCheck(): Promise<Ended> {
    const [, , ...args] = present((await this.stack.container()).healthCheck?.command);
    return run(DRAINER, args, await this.environment());
  }

  async stop(): Promise<void> {
    this.stopping = true;
    await this.scheduler;
    for (const task of this.tasks.values()) void task.stop();
    await Promise.all(this.endings);
  }

  private async schedule(): Promise<void> {
    for (; !this.stopping; await sleep(250)) {
      // The cluster goes when its stack is deleted.
      const listing = this.stack.aws.ecs.listTasks({ cluster: this.stack.id('Cluster') });
      const taskArns = (await listing.catch(() => undefined))?.taskArns ?? [];
      for (const [arn, task] of this.tasks) {
        if (taskArns.includes(arn)) continue;
        void task.stop();
        this.tasks.delete(arn);
      }
      for (const arn of taskArns) if (!this.tasks.has(arn)) await this.launch(arn);
    }
  }

  private async launch(arn: string): Promise<void> {
    const own = `${this.agentUrl}/${encodeURIComponent(arn)}`;
    const env = { ...(await this.environment()), ECS_CONTAINER_METADATA_URI_V4: own, ECS_AGENT_URI: own };
    const task = start(DRAINER, present((await this.stack.container()).command), env);
    this.tasks.set(arn, task);
    this.endings.push(task.ended.then((ended) => this.ended.push(ended)));
  }

  private async environment(): Promise<Env> {
    const env = { ...this.recorder.env, ...(await this.stack.environment()) };
    for (const { name, valueFrom } of (await this.stack.container()).secrets ?? []) {
      const args = ['get-secret-value', '--secret-id', present(valueFrom), '--query', 'SecretString'];
      env[present(name)] = (await this.stack.aws.cli('secretsmanager', ...args)) as string;
    }
    return env;
  }
}
