// The browser's database. It is IndexedDB, since one photo would fill localStorage. Its version
// never changes, because a tab that still runs an older page would block the upgrade.

const STORE = "chat";

const database = (async () => {
  const opening = indexedDB.open("samebits");
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  return result(opening);
})();

/** All of `act` happens, with no other tab in between, or none. It may await only `result`. */
export async function transact(mode, act) {
  const transaction = (await database).transaction(STORE, mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const [value] = await Promise.all([act(transaction.objectStore(STORE)), committed]);
  return value;
}

/** A failure gives undefined, and is announced as an `unsaved` event on the window. */
export function write(act) {
  return transact("readwrite", act).catch(() => void dispatchEvent(new Event("unsaved")));
}

export function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Also the key that the thing is stored under. */
export function newId(kind) {
  return `${kind}:${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
}

export function everyId(kind) {
  return IDBKeyRange.bound(`${kind}:`, `${kind};`);
}
