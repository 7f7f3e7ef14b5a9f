import { Fn, type aws_s3 as s3 } from 'aws-cdk-lib';
import { RESULTS_PREFIX } from './storage';

/** A fixed folder comes first, so that the grant never covers the whole bucket or the results. */
export const SAVE_KEY_PATTERN = String.raw`(?!${RESULTS_PREFIX}/)\w[\w.=-]*/(?=.*\{id\})[^*?$\s]+`;
export const SAVE_KEY_RULE =
  `must be like files/{id}.pdf: a fixed folder other than ${RESULTS_PREFIX}/, ` +
  'then a name with {id} and no *, ?, $ or space';

export interface SavePlace {
  readonly bucket: s3.IBucket;
  readonly key: string;
}

export function saveUri({ bucket, key }: SavePlace): string {
  return bucket.s3UrlForObject(key);
}

/** Every object that starts with the key's fixed beginning. */
export function savedFilesArn({ bucket, key }: SavePlace): string {
  return bucket.arnForObjects(`${Fn.select(0, Fn.split('{', key))}*`);
}

/**
 * As it starts, a worker begins and aborts an upload of `.drainer` in the key's last fixed folder.
 * A template cannot find that folder, so this allows the name anywhere under the first.
 */
export function probeArn({ bucket, key }: SavePlace): string {
  return bucket.arnForObjects(`${Fn.select(0, Fn.split('/', key))}/*.drainer`);
}
