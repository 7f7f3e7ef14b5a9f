export { Drainer } from './drainer';
export type { DrainerProps, Sidecar } from './props';
