// The session. Its token is kept in this tab's sessionStorage, and is sent only as a header.

export const getToken = () => sessionStorage.getItem("token");
export const storeToken = (value) => sessionStorage.setItem("token", value);

// Reloading clears one user's data from the page before the next signs in.
export function signOut() {
  sessionStorage.clear();
  history.replaceState(null, "", location.pathname);
  location.reload();
}

export function expire() {
  sessionStorage.removeItem("token");
  sessionStorage.setItem("notice", "Your token no longer works: it was revoked or replaced.");
  location.reload();
}

export function takeNotice() {
  const notice = sessionStorage.getItem("notice");
  sessionStorage.removeItem("notice");
  return notice ?? "";
}
