import { join } from 'node:path';
import { App, Validations } from 'aws-cdk-lib';
import { AwsSolutionsChecks } from 'cdk-nag';
import { stringify } from 'yaml';
import { TemplateStack } from './stack';

export const TEMPLATE_PATH = join(__dirname, '../template.yaml');

/** The text of `template.yaml`. Fails on any cdk-nag finding. */
export function render(): string {
  const app = new App();
  const stack = new TemplateStack(app);
  Validations.of(app).addPlugins(new AwsSolutionsChecks(app));
  const template = app.synth().getStackArtifact(stack.artifactId).template as object;
  // CloudFormation reads YAML 1.1, where a bare 2012-10-17 is a date, and has no aliases.
  const body = stringify(
    { AWSTemplateFormatVersion: '2010-09-09', ...template },
    { version: '1.1', aliasDuplicateObjects: false, lineWidth: 0, indentSeq: false },
  );
  return `# Generated from the CDK construct by \`npm run template\`. Do not edit.\n${body}`;
}
