// Values that survive a reload. In IndexedDB, since one photo would fill localStorage.

const STORE = "chat";

const database = (async () => {
  const opening = indexedDB.open("samebits");
  opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
  return new Promise((resolve, reject) => {
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
})();

async function transact(mode, act) {
  const transaction = (await database).transaction(STORE, mode);
  const request = act(transaction.objectStore(STORE));
  transaction.commit();
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Undefined where nothing was saved, or the browser allows no storage. */
export function load(name) {
  return transact("readonly", (store) => store.get(name)).catch(() => undefined);
}

/** A failure is announced as an `unsaved` event on the window. */
export function save(name, value) {
  transact("readwrite", (store) => store.put(value, name)).catch(() => {
    dispatchEvent(new Event("unsaved"));
  });
}
